//! The calling thread's time for one `clEnqueueNDRangeKernel`, with and without the join.
//!
//! The runtime is a stub that only fires AMD's callbacks and writes one dispatch, either itself or
//! through a queue thread. The detour, the callbacks and the plugin's lookup are the shipped ones.

use std::ffi::c_void;
use std::hint::{black_box, spin_loop};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use aqlhook::aql::KernelDispatch;
use aqlhook::host::opencl::Observer;
use aqlhook::{Host, Info, Needs, Plugin, Queue, Result, Rewriter, sim};
use aqlhook_rocr::opencl;
use aqlhook_rocr::opencl::interface::{self, Table, VdiAgent, VdiAgentCallbacks};
use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};

const SLOTS: u32 = 16_384;
const CALLS_PER_ROUND: u64 = 4096;
const CL_COMMAND_NDRANGE_KERNEL: u32 = 0x11F0;
const CL_QUEUED: i32 = 3;
const CL_SUBMITTED: i32 = 2;
const CL_COMPLETE: i32 = 0;

static TABLE: Mutex<Option<Table>> = Mutex::new(None);
static CALLBACKS: OnceLock<VdiAgentCallbacks> = OnceLock::new();
static CAPABILITIES: AtomicU64 = AtomicU64::new(0);
static PLUGIN_QUEUE: Mutex<Option<Queue>> = Mutex::new(None);
static JOINED: AtomicU64 = AtomicU64::new(0);

/// Finds the call of each dispatch, if there are calls.
struct Joiner(Host);

impl Plugin for Joiner {
    const INFO: Info = Info::new("joiner", "For benchmarks").needs(Needs::OPENCL_CALLS);

    fn new(host: &Host) -> Result<Self> {
        Ok(Self(host.clone()))
    }

    fn rewriter(&mut self, queue: &Queue) -> Rewriter<Self> {
        *PLUGIN_QUEUE.lock().unwrap() = Some(queue.clone());
        let (calls, mut joined) = (self.0.opencl_calls(queue), 0);
        Rewriter::new(move |batch, _| {
            let found = batch.dispatches().filter_map(|launch| calls.as_ref()?.of(launch));
            joined +=
                found.filter(|call| call.command_queue().and(call.kernel()).is_some()).count();
            JOINED.store(joined as u64, Ordering::Relaxed);
        })
    }
}

/// What a `cl_command_queue` points at.
struct CommandQueue {
    queue: sim::Queue,
    plugin_queue: Queue,
    observer: Option<Arc<Observer>>,
    is_direct: bool,
    enqueued: crossbeam_utils::CachePadded<AtomicU64>,
    submitted: crossbeam_utils::CachePadded<AtomicU64>,
}

fn get_callbacks() -> Option<&'static VdiAgentCallbacks> {
    CALLBACKS.get().filter(|_| CAPABILITIES.load(Ordering::Relaxed) & interface::EVENT_EVENTS != 0)
}

/// Spaced as the runtime's commands are.
fn get_event_handle(number: u64) -> usize {
    (1 + number as usize % SLOTS as usize) * 448
}

impl CommandQueue {
    fn submit(&self, number: u64) {
        let report = |status| {
            if let Some(callbacks) = get_callbacks() {
                callbacks.event_status_changed.unwrap()(
                    null(),
                    get_event_handle(number),
                    status,
                    0,
                );
            }
        };
        report(CL_SUBMITTED);
        let slot = self.queue.reserve().expect("a round fits the ring");
        let index = slot.index();
        // SAFETY: `self.queue` keeps the descriptor behind `handle()` allocated.
        let handle = unsafe { &*self.plugin_queue.handle() };
        if let Some(observer) = &self.observer {
            observer.on_slots_reserved(handle, index, 1);
        }
        slot.publish(KernelDispatch::new(1));
        self.queue.ring_for(index);
        report(CL_COMPLETE);
        self.submitted.store(number + 1, Ordering::Release);
    }

    fn run_queue_thread(&self, should_stop: &AtomicBool) {
        while !should_stop.load(Ordering::Relaxed) {
            let first = self.submitted.load(Ordering::Relaxed);
            (first..self.enqueued.load(Ordering::Acquire)).for_each(|number| self.submit(number));
            spin_loop();
        }
    }
}

#[allow(clippy::too_many_arguments, reason = "they are OpenCL's")]
unsafe extern "C" fn enqueue(
    queue: *mut c_void,
    _kernel: *mut c_void,
    _: u32,
    _: *const usize,
    _: *const usize,
    _: *const usize,
    _: u32,
    _: *const *mut c_void,
    _: *mut *mut c_void,
) -> i32 {
    // SAFETY: `time_calls` passes a pointer to a live `CommandQueue`.
    let queue = unsafe { &*queue.cast::<CommandQueue>() };
    let number = queue.enqueued.load(Ordering::Relaxed);
    if let Some(callbacks) = get_callbacks() {
        callbacks.event_create.unwrap()(
            null(),
            get_event_handle(number),
            CL_COMMAND_NDRANGE_KERNEL,
        );
        callbacks.event_status_changed.unwrap()(null(), get_event_handle(number), CL_QUEUED, 0);
    }
    // AMD's runtime appends with a compare-and-swap.
    queue.enqueued.fetch_add(1, Ordering::Release);
    if queue.is_direct {
        queue.submit(number);
    }
    0
}

unsafe extern "C" fn create_kernel(_: *mut c_void, _: *const i8, _: *mut i32) -> *mut c_void {
    std::ptr::dangling_mut()
}

/// Defines the functions of an agent, each of which does one thing through its last pointer.
macro_rules! agent {
    ($($field:ident($($name:tt: $type:ty),*) $body:block)*) => {
        VdiAgent {$($field: {
            #[allow(unused_unsafe)]
            unsafe extern "C" fn function(_: *const VdiAgent, $($name: $type),*) -> i32 {
                // SAFETY: the agent passes valid pointers.
                unsafe { $body };
                0
            }
            function
        }),*}
    };
}

static AGENT: VdiAgent = agent! {
    get_version_number(version: *mut i32) { *version = interface::AGENT_INTERFACE_VERSION }
    get_platform(_: *mut *mut c_void) {}
    get_time(_: *mut i64) {}
    set_callbacks(callbacks: *const VdiAgentCallbacks, _: usize) { CALLBACKS.get_or_init(|| *callbacks) }
    get_potential_capabilities(capabilities: *mut u64) { *capabilities = 7 }
    get_capabilities(_: *mut u64) {}
    set_capabilities(capabilities: *const u64, _: u32) { CAPABILITIES.fetch_xor(*capabilities, Ordering::Relaxed) }
    get_icd_dispatch_table(table: *mut Table, _: usize) { *table = TABLE.lock().unwrap().unwrap() }
    set_icd_dispatch_table(table: *const Table, _: usize) { *TABLE.lock().unwrap() = Some(*table) }
};

fn time_calls(
    gpu: &sim::Gpu,
    queue: &CommandQueue,
    kernel: *mut c_void,
    mut calls: u64,
) -> Duration {
    let enqueue = black_box(TABLE.lock().unwrap().unwrap().clEnqueueNDRangeKernel.unwrap());
    let (handle, mut total) = (std::ptr::from_ref(queue).cast_mut().cast(), Duration::ZERO);
    while calls > 0 {
        let (round, start) = (calls.min(CALLS_PER_ROUND), Instant::now());
        for _ in 0..round {
            // SAFETY: the stub reads only the queue.
            unsafe { enqueue(handle, kernel, 1, null(), null(), null(), 0, null(), null_mut()) };
        }
        total += start.elapsed();
        calls -= round;
        while queue.submitted.load(Ordering::Acquire) < queue.enqueued.load(Ordering::Relaxed) {
            std::thread::yield_now();
        }
        gpu.run();
    }
    total
}

fn bench_enqueues(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("OpenCL enqueue");
    for (is_direct, is_joined) in [(true, false), (true, true), (false, false), (false, true)] {
        // SAFETY: every entry may be null.
        let mut table: Table = unsafe { std::mem::zeroed() };
        table.clEnqueueNDRangeKernel = Some(enqueue);
        table.clCreateKernel = Some(create_kernel);
        *TABLE.lock().unwrap() = Some(table);
        CAPABILITIES.store(0, Ordering::Relaxed);

        let gpu = sim::Gpu::new();
        gpu.load::<Joiner>("").unwrap();
        let observer = is_joined.then(|| gpu.observe_opencl().unwrap());
        if let Some(observer) = &observer {
            // SAFETY: `AGENT` is a static, so the pointer stays valid.
            unsafe { opencl::attach_agent(&AGENT, Arc::clone(observer)) }.unwrap();
        }
        let queue = gpu.queue(SLOTS);
        queue.set_recording(false);
        let plugin_queue = PLUGIN_QUEUE.lock().unwrap().take().unwrap();
        let (enqueued, submitted) = Default::default();
        let queue = CommandQueue { queue, plugin_queue, observer, is_direct, enqueued, submitted };
        if let Some(callbacks) = CALLBACKS.get() {
            callbacks.command_queue_create.unwrap()(null(), (&raw const queue).addr());
        }
        let create_kernel = TABLE.lock().unwrap().unwrap().clCreateKernel.unwrap();
        // SAFETY: the stub reads none of its arguments.
        let kernel = unsafe { create_kernel(null_mut(), null(), null_mut()) };

        let id = BenchmarkId::new(
            if is_direct { "direct dispatch" } else { "queue thread" },
            if is_joined { "joined" } else { "no agent" },
        );
        let should_stop = AtomicBool::new(is_direct);
        JOINED.store(0, Ordering::Relaxed);
        std::thread::scope(|scope| {
            scope.spawn(|| queue.run_queue_thread(&should_stop));
            group.bench_function(id, |bencher| {
                bencher.iter_custom(|calls| time_calls(&gpu, &queue, kernel, calls))
            });
            should_stop.store(true, Ordering::Relaxed);
        });
        let calls = queue.enqueued.load(Ordering::Relaxed);
        assert_eq!(JOINED.load(Ordering::Relaxed), if is_joined { calls } else { 0 });
        // SAFETY: `AGENT` is the static that `attach_agent` received.
        unsafe { opencl::on_unload((&raw const AGENT).cast()) };
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(1));
    targets = bench_enqueues
}
criterion_main!(benches);
