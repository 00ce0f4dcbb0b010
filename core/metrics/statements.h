/* What a pool remembers about the statements it has run: a table of fixed size, in which the frequent and the
 * slow push out the rest. Its owner supplies the lock. */
#ifndef CS_METRICS_STATEMENTS_H
#define CS_METRICS_STATEMENTS_H

#include "base/time.h"
#include "cistern.h"

enum {
    CS_STATEMENT_SETS = 64,
    CS_STATEMENT_WAYS = 8,
    CS_READ_SHAPES = 256
};

typedef struct {
    uint64_t calls, errors, weight;
    cs_time total, slowest;
    cs_time cost; /* a moving average of the time that it keeps a connection busy */
    cs_time ran_at;
    cs_time fresh_cost, fresh_peak; /* of runs planned for their values: the average, and the recent worst */
    cs_time slow_cost;              /* of the run that set `replans` */
    int64_t replans;                /* how many more runs are planned afresh */
    bool exclusive;                 /* it was seen to need a connection of its own */
    char sql[CISTERN_TEXT_SIZE];
} cs_statement_record;

/* A shape of statement that has run as a plain read. Its literals may differ each time. */
typedef struct {
    uint64_t shape;
    cs_time cost;        /* as a statement's */
    cs_time apart_until; /* it joins no group before this */
    /* Until when all statements of that shape are believed plain, and on what grounds. */
    cs_time plain_until;
    uint64_t grounds;
} cs_read_record;

typedef struct {
    cs_read_record reads[CS_READ_SHAPES];
    uint64_t hashes[CS_STATEMENT_SETS][CS_STATEMENT_WAYS];
    cs_statement_record records[CS_STATEMENT_SETS][CS_STATEMENT_WAYS];
} cs_statements;

cs_statement_record *cs_statements_find(cs_statements *table, uint64_t hash);
cs_statement_record *cs_statements_record(cs_statements *table, uint64_t hash, const char *sql,
                                          cs_time duration, cs_time cost, bool failed);
/* NULL if there is none. */
cs_read_record *cs_statements_find_read(cs_statements *table, uint64_t shape);
/* A shape that is not known yet gets a record only from a run that was `plain`. Otherwise this gives NULL. */
cs_read_record *cs_statements_record_read(cs_statements *table, uint64_t shape, cs_time cost, bool plain);
/* Notices a run that may have had a `generic` plan, and was far slower than those planned for their values.
 */
void cs_statement_judge_plan(cs_statement_record *record, cs_time cost, bool generic);
size_t cs_statements_list(const cs_statements *table, cistern_statement_info *out, size_t capacity);

#endif
