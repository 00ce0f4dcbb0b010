/* What a shape keeps of a statement, and which statements it takes for those that one lock would stop. */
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

static void assert_shape(const char *sql, const char *wanted) {
    char text[CISTERN_TEXT_SIZE];
    cistern_sql_shape(sql, text, sizeof text);
    assert_string_equal(text, wanted);
    cs_shape shape;
    cs_sql_shape(sql, &shape);
    assert_string_equal(shape.name, wanted);
}

TEST(keeps_no_part_of_a_number) {
    assert_shape("select 0x1F, 0o17, 0b11, -0XdeadBEEF from t", "select ? from t");
    assert_shape("select * from cards where n = 4111_1111_1111.5_5 limit 1_0",
                 "select * from cards where n = ? limit ?");
    assert_shape("select t1.c2+3e-4 from t1", "select t1.c2+? from t1");
}

TEST(keeps_no_part_of_a_string_however_backslashes_are_read) {
    assert_shape("select 1 from t where a = 'it\\'s secret' and b = 'more'", "select ? from t where a = ...");
    assert_shape("select 1 from t where a = 'C:\\' and b = 'secret'", "select ? from t where a = ...");
    assert_shape("select N'it\\'s secret'", "select ...");
    assert_shape("select E'it\\'s secret' ~ '\\d+\\\\', $$\\$$ from t", "select ? ~ ? from t");
    assert_shape("select E'\x95\x5C' as a, 'secret' as b", "select ..."); /* one character in SJIS */
    assert_shape("select E'\xC3\xA9\\n' as a, 'secret' as b", "select ? as a, ? as b");
    assert_shape("select 'cut short by the serv", "select ?");
    assert_shape("select 4/2 /* secret */ /* secret, cut short", "select ?/? ...");
}

TEST(keeps_no_part_of_a_string_whose_quote_was_not_doubled) {
    assert_shape("select 'O'Brien secret'", "select ...");
    assert_shape("select 1 from t where a = 'O'Brien' and b = 'D'Arcy'", "select ? from t where a = ...");
    assert_shape("select 1 from t where a = 'the boys' secret' and b = 2", "select ? from t where a = ...");
    assert_shape("select a from t where b = 'the boys' secret'", "select a from t where b = ...");
    assert_shape("select \"secret", "select ...");
    assert_shape("select 'O''Brien'::text, 'a' as \"b\"", "select ?::text, ? as \"b\"");
    assert_shape("select a as \"b\"", "select a as \"b\"");
}

TEST(keeps_no_value_of_a_setting_however_it_is_spelled) {
    assert_shape("set app.tenant = secret", "set app.tenant = ?");
    assert_shape("begin; SET LOCAL search_path TO \"secret\", public", "begin; SET LOCAL search_path TO ?");
    assert_shape("set role \"secret\"; set role to secret", "set role ?; set role to ?");
    assert_shape("set session authorization secret", "set session authorization ?");
    assert_shape("set app.role.id to default; table t", "set app.role.id to default; table t");
    assert_shape("set a = secret; update t set a = b", "set a = ?; update t set a = b");
    assert_shape("alter role r in database d set app.key = secret",
                 "alter role r in database d set app.key = ?");
    assert_shape("ALTER SYSTEM SET a TO \"secret\"", "ALTER SYSTEM SET a TO ?");
    assert_shape("alter database d set a to secret; alter role r rename to s",
                 "alter database d set a to ?; alter role r rename to s");
    assert_shape("create function f() returns int as 'x' set a = secret",
                 "create function f() returns int as ? set a = ?");
    assert_shape("create or replace procedure p() as 'x' set a to secret",
                 "create or replace procedure p() as ? set a to ?");
    assert_shape("alter table t alter c set default a = b", "alter table t alter c set default a = b");
    assert_shape("set transaction read only", "set transaction read only");
}

TEST(cuts_a_shape_between_characters) {
    char text[10] = "untouched";
    cistern_sql_shape("select 1", text, 0);
    assert_string_equal(text, "untouched");
    cistern_sql_shape("select a\xC3\xA9", text, sizeof text);
    assert_string_equal(text, "select a");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(finds_one_table_however_it_is_written),
        cmocka_unit_test(finds_every_table_of_a_statement),
        cmocka_unit_test(goes_by_functions_where_there_is_no_table),
        cmocka_unit_test(keeps_no_part_of_a_number),
        cmocka_unit_test(keeps_no_part_of_a_string_however_backslashes_are_read),
        cmocka_unit_test(keeps_no_part_of_a_string_whose_quote_was_not_doubled),
        cmocka_unit_test(keeps_no_value_of_a_setting_however_it_is_spelled),
        cmocka_unit_test(cuts_a_shape_between_characters),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
