-- Gives the shop's work the cost that it would have on a large, busy database.

-- A page of the catalogue takes 25 ms.
create or replace view catalogue as
  select id, name, price, units as in_stock from items join stock on item_id = id
  where (select pg_sleep(0.025)) is not null;

-- An order's commit takes 8 ms, as if it waited for a standby. Its item's row stays locked meanwhile.
create function slow_commit() returns trigger language plpgsql as $$
begin
  perform pg_sleep(0.008);
  return null;
end $$;

create constraint trigger slow_commit after insert on orders initially deferred
  for each row execute function slow_commit();

-- Reading the orders, as a report does, takes a second. An insert passes through the view at no cost.
alter table orders rename to stored_orders;
create view orders as select * from stored_orders where (select pg_sleep(1)) is not null;
