//! Loads, launches and unloads modules. The test binary must install `CountingAllocator`.

use aqlhook::sim::{self, Gpu, Queue};

pub fn assert_unloaded_modules_are_freed(gpu: &Gpu, queue: &Queue) {
    const MODULE_BYTES: usize = 1 << 20;
    let peak_bytes = crate::allocator::measure_peak_bytes(|| {
        for _ in 0..32 {
            let mut bytes = sim::code_object([("kernel", &[][..])]);
            bytes.resize(MODULE_BYTES, 0);
            let module = gpu.load_code_object(bytes);
            queue.submit([module.kernel("kernel").dispatch(())]);
            gpu.run();
            module.unload();
            gpu.run();
        }
    });
    assert!(peak_bytes < 4 * MODULE_BYTES as isize, "{peak_bytes}");
}
