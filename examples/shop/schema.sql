create table items (
  id integer primary key,
  name text not null,
  price numeric(8, 2) not null
);

create table stock (
  item_id integer primary key references items,
  units integer not null check (units >= 0)
);

create table orders (
  id bigint generated always as identity primary key,
  item_id integer not null references items,
  quantity integer not null check (quantity > 0),
  total numeric(10, 2) not null,
  placed_at timestamptz not null default now()
);

create view catalogue as
  select id, name, price, units as in_stock from items join stock on item_id = id;

insert into items
  select n, (array['Scarf', 'Shirt', 'Ball', 'Poster', 'Flag'])[n % 5 + 1] || ' no. ' || n, 4.95 + n % 40
  from generate_series(1, 1000) as n;

insert into stock select id, 100 from items;

analyze items, stock;
