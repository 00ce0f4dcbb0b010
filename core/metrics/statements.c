#include "metrics/statements.h"

#include "base/sized.h"
#include "base/text.h"

#define LEAST_COST (100 * CS_MICROSECOND)
#define NOTICEABLE (2 * CS_MILLISECOND)

enum {
    REPAYMENT = 8
};

cs_statement_record *cs_statements_find(cs_statements *table, uint64_t hash) {
    size_t set = hash % CS_STATEMENT_SETS;
    for (size_t way = 0; way < CS_STATEMENT_WAYS; way++) {
        if (table->hashes[set][way] == hash && table->records[set][way].calls > 0)
            return &table->records[set][way];
    }
    return NULL;
}

/* Each newcomer costs the others a little weight, so that a statement that was once common does leave. */
static cs_statement_record *replace(cs_statements *table, uint64_t hash, const char *sql) {
    size_t set = hash % CS_STATEMENT_SETS, lightest = 0;
    cs_statement_record *records = table->records[set];
    for (size_t way = 1; way < CS_STATEMENT_WAYS; way++)
        lightest = records[way].weight < records[lightest].weight ? way : lightest;
    for (size_t way = 0; way < CS_STATEMENT_WAYS && records[lightest].calls > 0; way++)
        records[way].weight -= records[way].weight / 256 + (records[way].weight > 0);
    table->hashes[set][lightest] = hash;
    records[lightest] = (cs_statement_record){.weight = CS_STATEMENT_WAYS};
    cs_text_copy_sql(records[lightest].sql, sizeof records[lightest].sql, sql);
    return &records[lightest];
}

cs_statement_record *cs_statements_record(cs_statements *table, uint64_t hash, const char *sql,
                                          cs_time duration, cs_time cost, bool failed) {
    cs_statement_record *record = cs_statements_find(table, hash);
    if (!record) {
        record = replace(table, hash, sql);
        record->cost = cost;
    }
    record->calls++;
    record->errors += failed;
    record->weight += 1 + (uint64_t)(duration / CS_MILLISECOND);
    record->total += duration;
    record->slowest = duration > record->slowest ? duration : record->slowest;
    record->cost += (cost - record->cost) / 8;
    return record;
}

/* A shape has two places to choose from, so that two common ones seldom push each other out. */
cs_read_record *cs_statements_find_read(cs_statements *table, uint64_t shape) {
    cs_read_record *first = &table->reads[shape % CS_READ_SHAPES],
                   *second = &table->reads[(shape ^ 1) % CS_READ_SHAPES];
    return first->shape == shape ? first : second->shape == shape ? second : NULL;
}

cs_read_record *cs_statements_record_read(cs_statements *table, uint64_t shape, cs_time cost, bool plain) {
    cs_read_record *record = cs_statements_find_read(table, shape),
                   *first = &table->reads[shape % CS_READ_SHAPES];
    cost = cost > 0 ? cost : 0;
    if (record) {
        record->cost += (cost - record->cost) / 8;
    } else if (plain) {
        if (first->shape)
            table->reads[(shape ^ 1) % CS_READ_SHAPES] = *first;
        *(record = first) = (cs_read_record){.shape = shape, .cost = cost};
    }
    return record;
}

/* A wait for a lock or a processor looks the same as a bad plan. So planning goes on only for a multiple of
 * the time that was lost, and ends when a freshly planned run is slow too. */
void cs_statement_judge_plan(cs_statement_record *record, cs_time cost, bool generic) {
    cost = cost > LEAST_COST ? cost : LEAST_COST;
    if (!generic) {
        record->fresh_cost = record->fresh_cost ? record->fresh_cost + (cost - record->fresh_cost) / 2 : cost;
        record->fresh_peak -= record->fresh_peak / 4;
        record->fresh_peak = cost > record->fresh_peak ? cost : record->fresh_peak;
        record->replans = record->replans > 0 && 2 * cost < record->slow_cost ? record->replans - 1 : 0;
    } else if (record->fresh_cost && cost > 4 * record->fresh_peak + NOTICEABLE) {
        record->slow_cost = cost;
        record->replans = REPAYMENT * cost / record->fresh_cost;
    }
}

size_t cs_statements_list(const cs_statements *table, cistern_statement_info *out, size_t capacity) {
    size_t count = 0;
    for (size_t i = 0; i < (size_t)CS_STATEMENT_SETS * CS_STATEMENT_WAYS; i++) {
        const cs_statement_record *record = &table->records[i / CS_STATEMENT_WAYS][i % CS_STATEMENT_WAYS];
        if (record->calls == 0)
            continue;
        cistern_statement_info info = {.calls = record->calls,
                                       .errors = record->errors,
                                       .seconds = cs_to_seconds(record->total),
                                       .slowest = cs_to_seconds(record->slowest)};
        memcpy(info.sql, record->sql, sizeof info.sql);
        cs_sized_store(out, capacity, count++, &info, sizeof info);
    }
    return count;
}
