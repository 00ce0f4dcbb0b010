#include "pg/overrides.h"

#include <string.h>

#include "base/error.h"
#include "base/text.h"

static bool is_named(const cistern_setting *setting, const char *name) {
    return strcasecmp(setting->name, name) == 0;
}

bool cs_overrides_measure(const cistern_view *view, size_t *size, cistern_error **error) {
    size_t count = view->setting_count, bytes = sizeof(cs_overrides) + 2 * count * sizeof(char *);
    if (count > CISTERN_MAX_SETTINGS)
        return cs_fail(error, CISTERN_INVALID, "%zu settings: a view takes at most %d", count,
                       CISTERN_MAX_SETTINGS);
    for (size_t i = 0; i < count; i++) {
        const cistern_setting *setting = &view->settings[i];
        if (!setting->name || !*setting->name || !setting->value)
            return cs_fail(error, CISTERN_INVALID, "setting %zu needs a name and a value", i + 1);
        if (is_named(setting, "transaction_isolation") || is_named(setting, "transaction_read_only") ||
            is_named(setting, "transaction_deferrable"))
            return cs_fail(error, CISTERN_INVALID,
                           "the setting %s would last for one transaction: use default_%s", setting->name,
                           setting->name);
        bytes += strlen(setting->name) + strlen(setting->value) + 2;
    }
    *size = count ? (bytes + sizeof(char *) - 1) / sizeof(char *) * sizeof(char *) : 0;
    return true;
}

static uint64_t hash_of(const cistern_setting *setting) {
    return 31 * cs_text_hash(setting->name, strlen(setting->name)) ^
           cs_text_hash(setting->value, strlen(setting->value));
}

uint64_t cs_overrides_hash(const cistern_view *view) {
    uint64_t hash = 0;
    for (size_t i = 0; i < view->setting_count; i++)
        hash = 33 * hash + hash_of(&view->settings[i]);
    return hash;
}

/* A role may lack the right to set the others, and a new user resets the role. */
static int turn_of(const cistern_setting *setting) {
    return is_named(setting, "role") ? 2 : is_named(setting, "session_authorization");
}

cs_overrides *cs_overrides_init(const cistern_view *view, void *memory) {
    if (view->setting_count == 0)
        return NULL;
    cs_overrides *copy = memory;
    *copy = (cs_overrides){.count = (int)view->setting_count, .hash = cs_overrides_hash(view)};
    const char **text = copy->texts;
    char *data = (char *)(text + 2 * view->setting_count);
    for (int turn = 0; turn <= 2; turn++) {
        for (const cistern_setting *at = view->settings; at < view->settings + view->setting_count; at++) {
            if (turn_of(at) != turn)
                continue;
            *text++ = data;
            *text++ = data = stpcpy(data, at->name) + 1;
            data = stpcpy(data, at->value) + 1;
            /* The parser reads no setting with a dot in its name, so tenants can share a plain statement. */
            if (!strchr(at->name, '.'))
                copy->scope = 33 * copy->scope + hash_of(at);
            copy->shape_transaction |= strcasestr(at->name, "default_transaction_") == at->name;
        }
    }
    return copy;
}

bool cs_overrides_equal(const cs_overrides *a, const cs_overrides *b) {
    if (!a || !b)
        return a == b;
    bool equal = a->hash == b->hash && a->count == b->count;
    for (int i = 0; equal && i < 2 * a->count; i++)
        equal = strcmp(a->texts[i], b->texts[i]) == 0;
    return equal;
}
