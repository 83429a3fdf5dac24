//! The code objects that are loaded.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, PoisonError};

use super::CodeObject;
use crate::sync::RwLock;
use crate::sync::atomic::{AtomicU64, Ordering};

/// The process's table. Queues read it through a [`KernelCache`](super::KernelCache).
#[derive(Default)]
pub struct KernelRegistry {
    /// Increases after each change.
    pub(crate) change_count: AtomicU64,
    /// Increases with each unload, before `change_count` does.
    pub(crate) unload_count: AtomicU64,
    index: RwLock<CodeObjectIndex>,
}

#[derive(Default)]
struct CodeObjectIndex {
    by_address: BTreeMap<u64, Arc<CodeObject>>,
    by_executable: HashMap<u64, Vec<Arc<CodeObject>>>,
}

impl KernelRegistry {
    /// Makes the object's kernels known.
    pub fn insert(&self, object: Arc<CodeObject>) {
        self.update_index(|index| {
            if !object.address_range().is_empty() {
                index.by_address.insert(object.address_range().start, Arc::clone(&object));
            }
            index.by_executable.entry(object.executable()).or_default().push(object);
        });
    }

    /// Removes an executable's code objects, and returns them.
    pub fn remove_executable(&self, executable: u64) -> Vec<Arc<CodeObject>> {
        self.unload_code_objects(|index| {
            index.by_executable.remove(&executable).unwrap_or_default()
        })
    }

    /// Removes every code object, and returns the application's in the order of their loading.
    pub fn clear(&self) -> Vec<Arc<CodeObject>> {
        let mut objects = self.unload_code_objects(|index| {
            index.by_executable.drain().flat_map(|(_, objects)| objects).collect()
        });
        objects.retain(|object| !object.is_plugin_owned);
        objects.sort_by_key(|object| object.id());
        objects
    }

    /// Increases with each unload. The code objects of the unloads that it counts report
    /// `is_unloaded`.
    #[inline]
    pub fn count_unloads(&self) -> u64 {
        self.unload_count.load(Ordering::Acquire)
    }

    /// The code object whose image contains `address`.
    pub fn find_by_address(&self, address: u64) -> Option<Arc<CodeObject>> {
        let index = self.index.read().unwrap_or_else(PoisonError::into_inner);
        let (_, object) = index.by_address.range(..=address).next_back()?;
        object.address_range().contains(&address).then(|| Arc::clone(object))
    }

    fn unload_code_objects(
        &self,
        take: impl FnOnce(&mut CodeObjectIndex) -> Vec<Arc<CodeObject>>,
    ) -> Vec<Arc<CodeObject>> {
        self.update_index(|index| {
            let objects = take(index);
            for object in &objects {
                object.is_unloaded.store(true, Ordering::Relaxed);
                index.by_address.remove(&object.address_range().start);
            }
            self.unload_count.fetch_add(1, Ordering::Release);
            objects
        })
    }

    fn update_index<R>(&self, edit: impl FnOnce(&mut CodeObjectIndex) -> R) -> R {
        let result = edit(&mut self.index.write().unwrap_or_else(PoisonError::into_inner));
        self.change_count.fetch_add(1, Ordering::Release);
        result
    }
}
