//! Callbacks that travel with a packet, out of the reach of later plugins (rule 4).

use crate::abi::MarkerFn;
use crate::aql::Marker;
use crate::completion::{CompletionHook, PluginCallback};

pub enum MarkerHook {
    /// Written by the application or a C handler.
    Packet(Marker),
    Plugin(PluginCallback<MarkerFn>),
    /// A marker of this packet has fired already, so the packet must get the id that it reported.
    ReservedId,
}

impl MarkerHook {
    /// # Safety
    /// After this call, the source is only dropped.
    pub unsafe fn take(&mut self) -> Self {
        match self {
            Self::Packet(marker) => Self::Packet(*marker),
            Self::ReservedId => Self::ReservedId,
            // SAFETY: the caller only drops `self` after this call.
            Self::Plugin(callback) => Self::Plugin(unsafe { callback.take() }),
        }
    }
}

/// The callbacks of the batch that is in the chain.
#[derive(Default)]
pub struct BatchHooks {
    pub markers: ListArena<MarkerHook>,
    pub completions: ListArena<CompletionHook>,
}

impl BatchHooks {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.markers.nodes.is_empty() && self.completions.nodes.is_empty()
    }

    /// Discards the hooks that no packet has taken.
    #[inline]
    pub fn clear(&mut self) {
        self.markers.nodes.clear();
        self.completions.nodes.clear();
    }
}

/// Lists that share one allocation. A list is named by a number, and 0 is the empty one.
///
/// Appending makes a new list and leaves the old one as it was, so a failed plugin's additions are
/// undone by going back to the notes that it was given.
pub struct ListArena<T> {
    nodes: Vec<ListNode<T>>,
}

struct ListNode<T> {
    link: u32,
    item: T,
}

impl<T> Default for ListArena<T> {
    fn default() -> Self {
        Self { nodes: Vec::new() }
    }
}

impl<T> ListArena<T> {
    /// Sets `list` to the extended list, and returns the new item.
    #[inline(always)]
    pub fn append(&mut self, list: &mut u32, item: impl FnOnce() -> T) -> &mut T {
        // Reserve first, so that the item is constructed in place.
        self.nodes.reserve(1);
        let count = self.nodes.len() + 1;
        let link = std::mem::replace(list, count as u32);
        self.nodes.spare_capacity_mut()[0].write(ListNode { link, item: item() });
        // SAFETY: the node has just been written.
        unsafe { self.nodes.set_len(count) };
        &mut self.nodes[count - 1].item
    }

    /// Visits a list's items, oldest first. That consumes the list, so none is visited twice.
    #[inline(always)]
    pub fn drain_list(&mut self, list: u32, mut visit: impl FnMut(&mut T)) {
        let is_long = list != 0 && self.nodes[list as usize - 1].link != 0;
        let mut newer = if is_long { self.reverse_list(list) } else { list };
        while newer != 0 {
            let node = &mut self.nodes[newer as usize - 1];
            newer = std::mem::replace(&mut node.link, DRAINED_LINK);
            visit(&mut node.item);
        }
    }

    #[inline(never)]
    fn reverse_list(&mut self, list: u32) -> u32 {
        let (mut older, mut newer) = (list, 0);
        while older != 0 {
            let link = std::mem::replace(&mut self.nodes[older as usize - 1].link, newer);
            (older, newer) = (link, older);
        }
        newer
    }
}

/// The link of an item that has been visited. Following it panics before any second visit.
const DRAINED_LINK: u32 = u32::MAX;
