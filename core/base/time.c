#include "base/time.h"

#include "cistern.h"

double cistern_now(void) {
    return cs_to_seconds(cs_now());
}
