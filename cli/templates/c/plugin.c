/* An aqlhook plugin that counts launches and adds up their GPU time. Each function returns NULL, or
 * an error message, which disables the plugin. */
#include <inttypes.h>

#include "aqlhook.h"

/* Completions and `finish` run one at a time, so these need no lock. */
static uint64_t launches, nanoseconds;

static aqlhook_failure count_launch(void *host, void *data, const aqlhook_completion *completion)
{
    launches++;
    nanoseconds += completion->end - completion->start;
    return NULL;
}

/* Receives each batch of each queue, usually on the thread that launched it. */
static aqlhook_failure rewrite(void *host, const aqlhook_batch *batch, aqlhook_emitter *out)
{
    for (size_t position = 0; position < batch->count; position++)
        if (aqlhook_is_dispatch(&batch->packets[position]))
            aqlhook_on_complete(out, position, count_launch, NULL, 0);
    return NULL;
}

static aqlhook_failure finish(void *host)
{
    aqlhook_printf(host, "PLUGIN_NAME: %" PRIu64 " launches took %" PRIu64 " ns\n", launches, nanoseconds);
    return NULL;
}

AQLHOOK_EXPORT(.name = "PLUGIN_NAME", .about = "Counts launches and their GPU time",
               .needs = AQLHOOK_NEEDS_COMPLETION | AQLHOOK_NEEDS_OUTPUT,
               .rewrite = rewrite, .finish = finish);
