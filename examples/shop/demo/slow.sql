-- Gives the shop's queries the cost that they would have on a large, busy database.
create or replace view catalogue as
  select id, name, price, units as in_stock from items join stock on item_id = id
  where (select pg_sleep(0.020)) is not null;

create function slow_order() returns trigger language plpgsql as $$
begin
  perform pg_sleep(0.040);
  return null;
end $$;

create trigger slow_order after insert on orders execute function slow_order();
