/* Counts launches by kernel name.  cc -shared -fPIC -Iinclude examples/count.c -o libcount.so */
#include <aqlhook.h>

/* Completions and `finish` run one at a time, so the list needs no lock. */
static struct row { struct row *next; const aqlhook_kernel *kernel; size_t launches; } *rows;

static aqlhook_failure count_launch(void *host, void *data, const aqlhook_completion *completion)
{
    const aqlhook_kernel *kernel = completion->note->kernel;
    struct row **row = &rows;
    if (!kernel) /* A later plugin has dropped the launch. */
        return NULL;
    while (*row && strcmp((*row)->kernel->name, kernel->name) != 0)
        row = &(*row)->next;
    if (!*row && (*row = calloc(1, sizeof **row)))
        (*row)->kernel = aqlhook_retain_kernel(kernel);
    if (!*row)
        return "out of memory";
    (*row)->launches++;
    return NULL;
}

static aqlhook_failure rewrite(void *host, const aqlhook_batch *batch, aqlhook_emitter *out)
{
    for (size_t position = 0; position < batch->count; position++)
        if (aqlhook_is_dispatch(&batch->packets[position]))
            aqlhook_on_complete(out, position, count_launch, NULL, 0);
    return NULL;
}

static aqlhook_failure finish(void *host)
{
    for (struct row *row = rows; row; row = row->next)
        aqlhook_printf(host, "%8zu  %s\n", row->launches, aqlhook_kernel_name(row->kernel));
    return NULL;
}

AQLHOOK_EXPORT(.name = "count", .about = "Counts launches by kernel name",
               .needs = AQLHOOK_NEEDS_KERNELS | AQLHOOK_NEEDS_COMPLETION | AQLHOOK_NEEDS_OUTPUT,
               .rewrite = rewrite, .finish = finish);
