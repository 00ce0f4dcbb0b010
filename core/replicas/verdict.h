/* Whether a replica may answer, by positions in the write-ahead log. It has no lock, I/O or clock.
 *
 * A replica that has replayed the position which the primary gave when it was asked at some time has all that
 * was committed by then. So no two clocks are compared, and an idle primary's replica has no lag.
 */
#ifndef CS_REPLICAS_VERDICT_H
#define CS_REPLICAS_VERDICT_H

#include "base/time.h"
#include "cistern.h"

enum {
    CS_MOST_MARKS = 256,
    CS_IDENTITY_SIZE = 128
};

/* The primary stood there from when it was first asked so to when it was last. */
typedef struct {
    cs_time first_at, last_at;
    uint64_t flushed, written; /* an asynchronous commit is only among the second */
} cs_mark;

/* What the primary has said. */
typedef struct {
    cs_mark marks[CS_MOST_MARKS]; /* the oldest first */
    size_t count;
    unsigned era; /* changes when the marks start again, on another server */
    uint64_t timeline;
    char identity[CS_IDENTITY_SIZE];
    char silence[CISTERN_TEXT_SIZE]; /* why it did not answer the last time, or empty */
    bool is_gone;                    /* it could not be reached at all */
} cs_trail;

/* What a replica has said. */
typedef struct {
    cs_time asked_at, answered_at;
    uint64_t replayed, received, timeline;
    bool is_standby, is_streaming;
    cs_time idle_for; /* since the last commit that it replayed, by its clock and the primary's */
    char identity[CS_IDENTITY_SIZE];
} cs_report;

/* What follows for one replica. It starts as zero. */
typedef struct {
    cs_report report;
    char failure[CISTERN_TEXT_SIZE]; /* why it did not answer the last time, or empty */
    unsigned era;
    bool follows;                  /* it has been seen not to be ahead of the primary */
    uint64_t strayed_at;           /* or 0: the position at which it was */
    cs_time caught_up_at;          /* when it last had nothing left to replay */
    cs_time fresh_at, complete_at; /* see cs_route_entry; 0 if there is none */
} cs_standing;

typedef struct {
    const char *state; /* see cistern_replica_info */
    char reason[CISTERN_TEXT_SIZE];
    double lag;
    bool answers;
} cs_replica_verdict;

/* Places on two timelines cannot be compared, so a change drops the marks. */
void cs_trail_set_timeline(cs_trail *trail, uint64_t timeline);
void cs_trail_add(cs_trail *trail, const char *identity, uint64_t flushed, uint64_t written,
                  cs_time asked_at);
void cs_standing_add(cs_standing *standing, const cs_report *report);
/* Brings the standing up to date with the trail. */
cs_replica_verdict cs_judge_replica(cs_standing *standing, const cs_trail *trail, cs_time max_lag,
                                    cs_time now);

#endif
