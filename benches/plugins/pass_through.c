/* Looks at each packet and passes it on. Benchmarks load it as a library. */
#include <aqlhook.h>

static aqlhook_failure rewrite(void *host, const aqlhook_batch *batch, aqlhook_emitter *out)
{
    for (size_t at = 0; at < batch->count; at++)
        (void)*(const volatile uint16_t *)&batch->packets[at];
    return NULL;
}

AQLHOOK_EXPORT(.name = "pass-through-c", .about = "Passes each packet on", .rewrite = rewrite);
