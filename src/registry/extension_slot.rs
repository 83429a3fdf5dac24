//! Type-erased storage, in which a higher layer caches data for a kernel or a code object.

use std::any::{Any, TypeId};
use std::ptr;
use std::sync::OnceLock;

/// At most one value. Its `TypeId` is stored inline, so that an access makes no virtual call.
#[derive(Default)]
pub struct ExtensionSlot(OnceLock<(TypeId, Box<dyn Any + Send + Sync>)>);

impl ExtensionSlot {
    /// # Panics
    /// If an earlier call had another `T`.
    #[inline]
    pub fn get_or_default<T: Any + Default + Send + Sync>(&self) -> &T {
        let (type_id, value) = self.0.get_or_init(|| (TypeId::of::<T>(), Box::new(T::default())));
        assert!(*type_id == TypeId::of::<T>(), "the slot contains a value of another type");
        // SAFETY: `type_id` is the type of `value`, and equals that of `T`.
        unsafe { &*ptr::from_ref(&**value).cast() }
    }
}
