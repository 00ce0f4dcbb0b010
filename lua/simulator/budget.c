/* Divides a budget among the simulated processes by the real rule. The ledger in the database is left out:
 * all renew their claims at one instant, and a renewal costs nothing and never fails. */
#include "simulator/world.h"

void csl_budget_renew(csl_world *world) {
    size_t count = world->scenario->processes;
    int64_t total = 0, rank = -1, claimed = 0;
    for (size_t i = 0; i < count; i++) {
        csl_process *process = &world->processes[i];
        cs_needs needs = cs_pool_needs(process->pool);
        int64_t demand = cs_demand_note(&process->demand, needs.demand, 0, world->now);
        world->members[i] = (cs_budget_member){(int64_t)i, demand, needs.min, needs.max};
        process->claim = needs.held > process->fleet.share ? needs.held : process->fleet.share;
        claimed += process->claim;
        if (needs.total_rank > rank) {
            total = needs.total;
            rank = needs.total_rank;
        }
    }

    cs_budget_plan plan = cs_budget_divide(total, world->members, count);
    for (size_t i = 0; i < count; i++) {
        csl_process *process = &world->processes[i];
        int64_t share = cs_budget_share(&plan, &world->members[i]);
        if (share > process->claim) { /* it grows only into what the others have given up */
            int64_t room = process->claim + (total > claimed ? total - claimed : 0);
            share = share < room ? share : room;
            claimed += share - process->claim;
        }
        cs_fleet *fleet = &process->fleet;
        bool spare = cs_budget_keeps_spare(&world->members[i], share);
        if (fleet->total != total || fleet->share != share || fleet->spare != spare) {
            *fleet = (cs_fleet){.members = (int64_t)count, .total = total, .share = share, .spare = spare};
            cs_pool_set_fleet(process->pool, fleet, "a new share of the budget", world->now);
            csl_process_run_effects(process);
        }
    }
    world->next_renewal = world->now + cs_budget_interval((int64_t)count);
}
