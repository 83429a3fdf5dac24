//! A small map whose values are computed once and then read with no lock.

use std::sync::OnceLock;

/// A list that only grows, so a value never moves.
pub struct OnceMap<K, V>(OnceLock<Box<(K, V, Self)>>);

impl<K, V> Default for OnceMap<K, V> {
    fn default() -> Self {
        Self(OnceLock::new())
    }
}

impl<K, V> OnceMap<K, V> {
    /// `create` returns a key that `matches_key` accepts. Other threads that need a new value wait
    /// for it.
    #[inline]
    pub fn get_or_insert_with(
        &self,
        matches_key: impl Fn(&K) -> bool,
        create: impl FnOnce() -> (K, V),
    ) -> &V {
        let (mut rest, mut create) = (self, Some(create));
        loop {
            let (key, value, next) = &**rest.0.get_or_init(|| {
                let (key, value) =
                    create.take().expect("`create` returns a key that `matches_key` accepts")();
                Box::new((key, value, Self::default()))
            });
            if matches_key(key) {
                return value;
            }
            rest = next;
        }
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        std::iter::successors(self.0.get(), |entry| entry.2.0.get()).map(|entry| &entry.1)
    }
}
