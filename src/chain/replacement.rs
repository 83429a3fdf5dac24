//! Preserves the ordering, fences and completion signal of a replaced packet (rule 11).

use smallvec::SmallVec;

use crate::aql::{Barrier, FenceScope, Header, Packet, Signal};

pub(super) type PacketList = SmallVec<Packet, 2>;

/// Takes `original`'s completion signal off a packet that a plugin copied from it.
#[inline(always)]
pub(super) fn strip_original_signal(original: &Packet, added: Packet) -> Packet {
    let signal = original.completion_signal().filter(|signal| signal.is_some());
    match signal.is_some() && added.completion_signal() == signal {
        true => added.with_completion_signal(Signal::NONE),
        false => added,
    }
}

/// Makes `replacement` start no sooner than `original` would have, and complete its signal.
///
/// If markers or completions are attached to the original, some packet must remain to carry them.
pub(super) fn inherit_synchronization(
    original: &Packet,
    replacement: &mut PacketList,
    is_marked: bool,
    is_awaited: bool,
) {
    let header = original.header();
    let signal = original.completion_signal().unwrap_or_default();
    let dependency =
        |packet: &Packet| packet.launch().map_or(Signal::NONE, |launch| launch.dependency_signal());

    if dependency(original).is_some()
        && replacement.first().map(dependency) != Some(dependency(original))
    {
        replacement.insert(0, Barrier::all([dependency(original)]).into());
    }
    let has_end_effects = signal.is_some() || header.release() != FenceScope::None || is_awaited;
    let has_start_effects = header.barrier() || header.acquire() != FenceScope::None || is_marked;
    let needs_barrier = match replacement.last() {
        None => has_start_effects || has_end_effects,
        Some(last) => match last.completion_signal() {
            Some(own) => own.is_some() && signal.is_some(),
            None => signal.is_some() || is_awaited,
        },
    };
    if needs_barrier {
        replacement.push(Barrier::new().into());
    }

    let has_multiple_packets = replacement.len() > 1;
    if let Some(first) = replacement.first_mut() {
        let own = first.header();
        let acquire = own.acquire().max(header.acquire());
        set_header(
            first,
            own.with_barrier(own.barrier() || header.barrier()).with_acquire(acquire),
        );
    }
    if let Some(last) = replacement.last_mut() {
        let own = last.header();
        // Only the barrier bit makes the last packet's end the end of them all.
        let barrier = own.barrier() || (has_multiple_packets && has_end_effects);
        set_header(
            last,
            own.with_barrier(barrier).with_release(own.release().max(header.release())),
        );
        if signal.is_some() {
            *last = last.with_completion_signal(signal);
        }
    }
}

/// A narrow store stalls the wide copy that follows, so the usual unchanged header gets none.
#[inline(always)]
fn set_header(packet: &mut Packet, header: Header) {
    if packet.header() != header {
        *packet = packet.with_header(header);
    }
}
