//! A duplex single-producer, single-consumer channel, with no read-modify-write on either side.
//!
//! Loom cannot instrument rtrb's ring, so under loom a model with the same ordering replaces it.
//! The loom tests check our use of the ring, not the ring itself.

#[cfg(aqlhook_loom)]
use loom_model::{Consumer, Producer, RingBuffer};
#[cfg(not(aqlhook_loom))]
use rtrb::{Consumer, Producer, RingBuffer};

/// One endpoint of a duplex channel.
pub struct DuplexEndpoint<T> {
    outgoing: Producer<T>,
    incoming: Consumer<T>,
    capacity: usize,
}

/// Creates both endpoints, for at most `capacity` items in total.
pub fn create_duplex_channel<T>(capacity: usize) -> [DuplexEndpoint<T>; 2] {
    let [forward, backward] = [(); 2].map(|()| RingBuffer::new(capacity));
    [(forward.0, backward.1), (backward.0, forward.1)].map(|(outgoing, incoming)| DuplexEndpoint {
        outgoing,
        incoming,
        capacity,
    })
}

impl<T> DuplexEndpoint<T> {
    #[inline(always)]
    pub fn send(&mut self, item: T) {
        assert!(self.outgoing.push(item).is_ok(), "the channel's capacity covers every item");
    }

    #[inline(always)]
    pub fn receive(&mut self) -> Option<T> {
        self.incoming.pop().ok()
    }

    /// How many items this side can receive now.
    pub fn incoming_count(&self) -> usize {
        self.incoming.slots()
    }

    /// How many items the other side has yet to receive.
    pub fn outgoing_count(&self) -> usize {
        self.capacity - self.outgoing.slots()
    }
}

#[cfg(aqlhook_loom)]
mod loom_model {
    use std::collections::VecDeque;
    use std::sync::{Arc, Mutex};

    use loom::sync::atomic::{AtomicUsize, Ordering};

    pub struct RingBuffer<T> {
        /// Std's lock, which loom does not see, so it adds no ordering.
        items: Mutex<VecDeque<T>>,
        push_count: AtomicUsize,
        capacity: usize,
    }
    pub struct Producer<T>(Arc<RingBuffer<T>>, usize);
    pub struct Consumer<T>(Arc<RingBuffer<T>>, usize);

    impl<T> RingBuffer<T> {
        #[allow(clippy::new_ret_no_self, reason = "as rtrb has it")]
        pub fn new(capacity: usize) -> (Producer<T>, Consumer<T>) {
            let ring = Self { items: Mutex::default(), push_count: AtomicUsize::new(0), capacity };
            let ring = Arc::new(ring);
            (Producer(Arc::clone(&ring), 0), Consumer(ring, 0))
        }
    }

    impl<T> Producer<T> {
        pub fn push(&mut self, item: T) -> Result<(), ()> {
            self.0.items.lock().unwrap().push_back(item);
            self.1 += 1;
            self.0.push_count.store(self.1, Ordering::Release);
            Ok(())
        }

        pub fn slots(&self) -> usize {
            self.0.capacity - self.0.items.lock().unwrap().len()
        }
    }

    impl<T> Consumer<T> {
        pub fn pop(&mut self) -> Result<T, ()> {
            if self.slots() == 0 {
                return Err(());
            }
            self.1 += 1;
            self.0.items.lock().unwrap().pop_front().ok_or(())
        }

        pub fn slots(&self) -> usize {
            self.0.push_count.load(Ordering::Acquire) - self.1
        }
    }
}
