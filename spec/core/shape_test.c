/* Which statements the shape takes for those that one lock would stop. */
#include "pool_rig.h"

#include "pg/shape.h"

static uint64_t tables_of(const char *sql) {
    cs_shape shape;
    cs_sql_shape(sql, &shape);
    return shape.tables;
}

TEST(finds_one_table_however_it_is_written) {
    uint64_t read = tables_of("select * from orders"), written = tables_of("insert into orders values (1)");
    assert_true(read && written && !(read & written));
    assert_int_equal(tables_of("SELECT count(*) FROM ONLY shop.\"orders\" o WHERE id = 'from items'"), read);
    assert_int_equal(tables_of("select 1 from (select 1 from Orders for update nowait) as inner_rows"), read);
    assert_int_equal(tables_of("update orders set n = f(n)"), written);
    assert_int_equal(tables_of("delete from orders"), written);
    assert_int_equal(tables_of("insert into orders values (1) on conflict (id) do update set n = 1"),
                     written);
}

TEST(finds_every_table_of_a_statement) {
    uint64_t orders = tables_of("select * from orders"), items = tables_of("select * from items");
    assert_int_equal(orders & items, 0);
    assert_int_equal(tables_of("select * from orders join items using (id)"), orders | items);
    assert_int_equal(tables_of("insert into orders select * from items"),
                     tables_of("delete from orders") | items);
}

TEST(goes_by_functions_where_there_is_no_table) {
    assert_int_not_equal(tables_of("select place_order(1)"), 0);
    assert_int_equal(tables_of("select place_order($1) as id"), tables_of("select place_order(1)"));
    assert_int_equal(tables_of("select 1"), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(finds_one_table_however_it_is_written),
        cmocka_unit_test(finds_every_table_of_a_statement),
        cmocka_unit_test(goes_by_functions_where_there_is_no_table),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
