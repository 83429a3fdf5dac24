//! Dispatches that carry a tag as their kernel object, so that a test can distinguish them.

use aqlhook::aql::{KernelDispatch, Packet, Signal};
use aqlhook::sim::Queue;

pub fn create_dispatch(tag: u64) -> Packet {
    KernelDispatch::new(tag).into()
}

pub fn create_dispatches(tags: impl IntoIterator<Item = u64>) -> Vec<Packet> {
    tags.into_iter().map(create_dispatch).collect()
}

pub fn create_signalling_dispatch(tag: u64, signal: Signal) -> Packet {
    create_dispatch(tag).with_completion_signal(signal)
}

pub fn get_tag(packet: &Packet) -> Option<u64> {
    packet.launch().map(|launch| launch.kernel_object())
}

/// Returns the tags of the dispatches that have run.
pub fn get_received_tags(queue: &Queue) -> Vec<u64> {
    assert_eq!(queue.fault(), None);
    queue.received().iter().filter_map(|received| get_tag(&received.packet)).collect()
}

/// Returns the tag and hardware queue id of each dispatch that has run.
pub fn get_hardware_ids(queue: &Queue) -> Vec<(u64, u64)> {
    queue
        .received()
        .iter()
        .filter_map(|received| Some((get_tag(&received.packet)?, received.id)))
        .collect()
}

/// Returns the tag and reported id of each `sim::marker` that has fired.
pub fn get_reported_ids(queue: &Queue) -> Vec<(u64, u64)> {
    queue.fired_markers().iter().map(|fired| (fired.tag, fired.packet_id)).collect()
}
