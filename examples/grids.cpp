// Lists each kernel's grids.  c++ -shared -fPIC -Iinclude examples/grids.cpp -o libgrids.so
#include <aqlhook.h>

#include <map>
#include <string>

struct Grids : aqlhook::plugin {
    using plugin::plugin;
    std::map<std::pair<std::string, std::array<uint64_t, 3>>, size_t> launches;

    // Completions and `finish` run one at a time, so the map needs no lock.
    void count_launch(const aqlhook_completion &completion)
    {
        auto size = [&](unsigned axis) { return aqlhook_grid_size(completion.packet, axis); };
        if (aqlhook_is_dispatch(completion.packet))
            launches[{aqlhook_kernel_name(completion.note->kernel), {size(0), size(1), size(2)}}]++;
    }

    auto rewriter(const aqlhook_queue &)
    {
        return [this](const aqlhook_batch &batch, aqlhook_emitter *out) {
            for (size_t position = 0; position < batch.count; position++)
                if (aqlhook_is_dispatch(&batch.packets[position]))
                    aqlhook_on_complete(out, position, [this](auto &completion) { count_launch(completion); });
        };
    }

    void finish()
    {
        for (const auto &[launch, launch_count] : launches) {
            const auto &[name, grid] = launch;
            aqlhook_printf(host, "%8zu  %lux%lux%lu  %s\n", launch_count, grid[0], grid[1], grid[2], name.c_str());
        }
    }
};

AQLHOOK_EXPORT_CLASS(Grids, .name = "grids", .about = "Lists the grids that each kernel is launched with",
                     .needs = AQLHOOK_NEEDS_KERNELS | AQLHOOK_NEEDS_COMPLETION | AQLHOOK_NEEDS_OUTPUT);
