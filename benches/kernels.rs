//! The cost of kernel identity, with 50,000 kernels loaded.

use std::hint::black_box;
use std::sync::Arc;

use aqlhook::registry::{CodeObject, KernelCache, KernelRegistry};
use aqlhook::sim::{self, Parameter};
use aqlhook_code_object::LoadInfo;
use criterion::{BatchSize, Criterion, criterion_group, criterion_main};

const KERNEL_COUNT: u64 = 50_000;

fn create_code_object(kernels: u64) -> Arc<Vec<u8>> {
    let parameters = [Parameter::pointer("out"), Parameter::value::<i32>("count")];
    let name = |number| format!("_Z4gemmILi{number}EEvPfi");
    Arc::new(sim::code_object((0..kernels).map(|number| (name(number), &parameters[..]))))
}

/// Returns the address of the first kernel. The others follow 64 bytes apart.
fn load_code_object(kernels: &KernelRegistry, file: &Arc<Vec<u8>>, executable: u64) -> u64 {
    let base = (executable + 1) << 32;
    let range = base..base + file.len() as u64;
    let load = LoadInfo {
        executable,
        address_range: range,
        load_delta: base as i64,
        ..LoadInfo::default()
    };
    kernels.insert(CodeObject::new(file.clone(), load));
    base + 128
}

fn assert_found(cache: &mut KernelCache, address: u64) {
    // SAFETY: the pointer from `find_kernel` is valid until the next `refresh`.
    assert!(unsafe { (*cache.find_kernel(address)).id } != 0);
}

fn bench_lookups(criterion: &mut Criterion) {
    let kernels = Arc::default();
    let first = load_code_object(&kernels, &create_code_object(KERNEL_COUNT), 0);
    for in_use in [100, 5_000, KERNEL_COUNT] {
        let mut cache = KernelCache::new(&kernels);
        let scattered = (0..in_use).map(|number| first + number * 7919 % KERNEL_COUNT * 64);
        let addresses =
            Vec::from_iter(scattered.inspect(|&address| assert_found(&mut cache, address)));
        let mut next = addresses.iter().cycle();
        criterion.bench_function(&format!("find/{in_use} in use"), |bencher| {
            bencher.iter(|| cache.find_kernel(*next.next().unwrap()))
        });
    }
    let mut cache = KernelCache::new(&kernels);
    criterion.bench_function("refresh", |bencher| bencher.iter(|| black_box(&mut cache).refresh()));
}

fn bench_loads(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("load and launch");
    group.sample_size(10);
    for (objects, kernels_in_each) in [(1, KERNEL_COUNT), (1_000, 5), (10_000, 5)] {
        let file = create_code_object(kernels_in_each);
        let run = |kernels: &mut Arc<KernelRegistry>| {
            let mut cache = KernelCache::new(kernels);
            for executable in 0..objects {
                let first = load_code_object(kernels, &file, executable);
                cache.refresh();
                assert_found(&mut cache, first);
            }
        };
        group.bench_function(format!("{objects} of {kernels_in_each} kernels"), |bencher| {
            bencher.iter_batched_ref(Arc::default, run, BatchSize::PerIteration)
        });
    }
}

criterion_group!(benches, bench_lookups, bench_loads);
criterion_main!(benches);
