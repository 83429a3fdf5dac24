//! The `Host` methods that inspect queues, signals and memory.

use std::cell::RefCell;

use aqlhook::aql::{KernelDispatch, Signal};
use aqlhook::sim::{Gpu, QueueOptions, Switch};
use aqlhook::{Host, Info, Needs, Plugin, Queue, QueueIndices, Result, Rewriter};

thread_local! {
    static HOST: RefCell<Option<Host>> = const { RefCell::new(None) };
    static QUEUES: RefCell<Vec<Queue>> = const { RefCell::new(Vec::new()) };
}

/// Stores its `Host` in `HOST` and its queues in `QUEUES`.
struct HandleExporter;

impl Plugin for HandleExporter {
    const INFO: Info = Info::new("exporter", "For tests").needs(Needs::KERNELS);

    fn new(host: &Host) -> Result<Self> {
        HOST.set(Some(host.clone()));
        Ok(Self)
    }

    fn rewriter(&mut self, queue: &Queue) -> Rewriter<Self> {
        QUEUES.with_borrow_mut(|queues| queues.push(queue.clone()));
        Rewriter::none()
    }
}

fn load_plugin() -> (Gpu, Switch, Host) {
    let gpu = Gpu::new();
    let switch = gpu.load::<HandleExporter>("").unwrap();
    (gpu, switch, HOST.take().unwrap())
}

#[test]
fn queue_indices_match_the_hardware_queue_until_it_is_destroyed() {
    let (gpu, _, host) = load_plugin();
    let (queue, plugin_queue) = (gpu.queue(8), QUEUES.take().remove(0));
    queue.submit([1, 2, 3].map(KernelDispatch::new));
    queue.step(1);
    assert_eq!(host.queue_indices(&plugin_queue), Some(QueueIndices { read: 1, write: 3 }));
    drop(queue);
    let _queue_reusing_memory = gpu.queue(8);
    assert_eq!(host.queue_indices(&plugin_queue), None);
}

#[test]
fn lagging_read_index_advances_past_invalidated_headers() {
    let (gpu, _, host) = load_plugin();
    let (queue, plugin_queue) = (gpu.queue(8), QUEUES.take().remove(0));
    queue.hold_read_index(true);
    queue.submit([1, 2, 3].map(KernelDispatch::new));
    queue.step(2);
    assert_eq!(host.queue_indices(&plugin_queue), Some(QueueIndices { read: 2, write: 3 }));
    queue.step(1);
    assert_eq!(host.queue_indices(&plugin_queue), Some(QueueIndices { read: 3, write: 3 }));
}

#[test]
fn reserved_slot_of_a_shared_ring_does_not_count_as_read() {
    let (gpu, _, host) = load_plugin();
    let queue = gpu.queue_with(QueueOptions { shared: true, ..QueueOptions::default() });
    let (plugin_queue, (sender, receiver)) = (QUEUES.take().remove(0), std::sync::mpsc::channel());
    queue.add(Rewriter::new(move |batch, out| {
        for packet in batch {
            let (host, plugin_queue, sender) = (host.clone(), plugin_queue.clone(), sender.clone());
            out.forward(packet)
                .marker(move |_| sender.send(host.queue_indices(&plugin_queue)).unwrap());
        }
    }));
    queue.submit([KernelDispatch::new(1)]);
    assert_eq!(receiver.try_recv(), Ok(Some(QueueIndices { read: 0, write: 1 })));
}

#[test]
fn only_a_live_signal_has_a_value() {
    let (gpu, _, host) = load_plugin();
    let (signal, zeros) = (gpu.signal(7), gpu.allocate(&[0u8; 64]));
    assert_eq!(host.signal_value(signal), Some(7));
    gpu.destroy_signal(signal);
    for handle in [signal.0, zeros, 0, 0x40, u64::MAX] {
        assert_eq!(host.signal_value(Signal(handle)), None);
    }
}

#[test]
fn peek_memory_fails_past_the_end_of_an_allocation() {
    let (gpu, _, host) = load_plugin();
    let address = gpu.allocate(&[1u8, 2, 3]);
    assert_eq!(host.peek_memory(address + 1, 2), Some(vec![2, 3]));
    assert_eq!(host.peek_memory(address + 1, 3), None);
}

#[test]
fn code_object_is_found_while_it_is_loaded() {
    let (gpu, _, host) = load_plugin();
    let kernel = gpu.define("scale", &[]);
    let found = host.code_object_at(kernel.object() + 1);
    assert_eq!(found.as_ref(), kernel.code_object());
    kernel.unload();
    assert_eq!(host.code_object_at(kernel.object()), None);
}

#[test]
fn is_paused_reflects_the_switch() {
    let (_gpu, switch, host) = load_plugin();
    assert!(!host.is_paused());
    switch.set_enabled(false);
    assert!(host.is_paused());
    // As at exit, when its last callbacks have yet to run.
    switch.set_enabled(true);
    switch.remove();
    assert!(!host.is_paused());
}
