//! A plugin's handle to a kernel.

use std::hash::{Hash, Hasher};
use std::{fmt, ptr, slice};

use aqlhook_abi::KernelRef;

use crate::abi::{RawKernel, RawKernelMetadata};
use crate::aql::KernelDescriptor;
use crate::text::write_escaped;
use crate::{Argument, ArgumentValue, CodeObject};

/// A kernel. Cloning it is cheap, and it stays valid after the kernel has been unloaded.
///
/// Two handles are equal if they refer to the same load of the same kernel, so a `Kernel` can be a
/// map key. `Display` prints the name with control characters escaped.
#[derive(Clone)]
#[repr(transparent)]
pub struct Kernel(KernelRef);

impl Kernel {
    /// # Safety
    /// `raw` is a kernel that is valid while it is borrowed.
    #[inline]
    pub(super) unsafe fn from_raw_ref(raw: &*const RawKernel) -> &Self {
        // SAFETY: `Self` is a transparent wrapper of the pointer, which is valid during the borrow.
        unsafe { &*ptr::from_ref(raw).cast() }
    }

    #[inline]
    fn raw(&self) -> &RawKernel {
        // SAFETY: this handle keeps the kernel valid.
        unsafe { &*self.0.as_raw() }
    }

    #[inline]
    pub(super) fn as_raw(&self) -> *const RawKernel {
        self.0.as_raw()
    }

    #[inline]
    fn names(&self) -> [&str; 2] {
        // SAFETY: this handle keeps the kernel valid.
        unsafe { KernelRef::read_names(self.0.as_raw()) }
    }

    /// Unique in the process, and never reused. 0 if the kernel is not [named](Self::is_named).
    #[inline]
    pub fn id(&self) -> u64 {
        self.raw().id
    }

    /// False for the unnamed kernel, which represents every address outside a readable code object.
    #[inline]
    pub fn is_named(&self) -> bool {
        self.id() != 0
    }

    /// The demangled name, such as `scale(float*, int)`, or `(unnamed)`.
    #[inline]
    pub fn name(&self) -> &str {
        self.names()[0]
    }

    /// The symbol's name without `.kd`, such as `_Z5scalePfi`. Empty if the kernel is not named.
    #[inline]
    pub fn mangled_name(&self) -> &str {
        self.names()[1]
    }

    /// The `kernel_object` of its dispatches. 0 if the kernel is not named.
    #[inline]
    pub fn object(&self) -> u64 {
        self.raw().object
    }

    /// The size of its arguments in bytes, hidden ones included. 0 if the kernel is not named.
    #[inline]
    pub fn kernarg_size(&self) -> usize {
        self.raw().kernarg_size as usize
    }

    /// A host copy of its descriptor, if the kernel is named.
    pub fn descriptor(&self) -> Option<&KernelDescriptor> {
        // SAFETY: the pointer is null, or to a descriptor that lives as long as the kernel.
        unsafe { self.raw().descriptor.cast::<KernelDescriptor>().as_ref() }
    }

    /// The code object that contains it, if the kernel is named.
    pub fn code_object(&self) -> Option<&CodeObject> {
        let raw = &self.raw().code_object;
        // SAFETY: a kernel keeps its code object valid.
        (!raw.is_null()).then(|| unsafe { CodeObject::from_raw_ref(raw) })
    }

    /// The compiler's metadata, which the first call parses. `None` if it is missing or corrupt.
    pub fn metadata(&self) -> Option<&KernelMetadata> {
        // SAFETY: `self` retains the kernel, which owns the metadata. `KernelMetadata` is
        // transparent.
        unsafe { ((*self.raw().table).metadata)(self.0.as_raw()).cast::<KernelMetadata>().as_ref() }
    }

    /// The kernel's entry of the code object's `amdhsa.kernels`, in MessagePack. Empty if there is
    /// none.
    pub fn metadata_bytes(&self) -> &[u8] {
        let mut size = 0;
        // SAFETY: `self` retains the kernel and its code object, which owns the returned bytes.
        unsafe {
            let start = ((*self.raw().table).metadata_bytes)(self.0.as_raw(), &mut size);
            slice::from_raw_parts(start, size)
        }
    }

    /// The arguments in order, hidden ones included. Empty without [metadata](Self::metadata).
    pub fn arguments(&self) -> &[Argument] {
        self.metadata().map_or(&[], |KernelMetadata(raw)| {
            // SAFETY: the metadata owns `argument_count` arguments, and `Argument` is transparent.
            unsafe { slice::from_raw_parts(raw.arguments.cast(), raw.argument_count) }
        })
    }

    /// Pairs each argument with its part of `kernargs`, and omits those that are out of bounds.
    pub fn read_arguments<'a>(
        &'a self,
        kernargs: &'a [u8],
    ) -> impl Iterator<Item = ArgumentValue<'a>> + Clone {
        self.arguments().iter().filter_map(|argument| argument.read(kernargs))
    }
}

impl PartialEq for Kernel {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Kernel {}

impl Hash for Kernel {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_escaped(f, self.name())
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernel").field("id", &self.id()).field("name", &self.name()).finish()
    }
}

/// The compiler's metadata for a kernel. A numeric field that the compiler omitted is 0.
#[derive(Debug)]
#[repr(transparent)]
pub struct KernelMetadata(RawKernelMetadata);

// SAFETY: the metadata and its arguments are immutable.
unsafe impl Sync for KernelMetadata {}

impl KernelMetadata {
    /// The required alignment of the argument block.
    pub fn kernarg_alignment(&self) -> usize {
        self.0.kernarg_alignment as usize
    }

    /// The maximum number of work-items in a workgroup.
    pub fn max_workgroup_size(&self) -> u32 {
        self.0.max_workgroup_size
    }

    /// The required workgroup size, if the kernel has one.
    pub fn required_workgroup_size(&self) -> Option<[u32; 3]> {
        Some(self.0.required_workgroup_size).filter(|size| *size != [0; 3])
    }

    /// Lanes in a wave.
    pub fn wavefront_size(&self) -> u32 {
        self.0.wavefront_size
    }

    /// Scalar registers for each wave.
    pub fn sgpr_count(&self) -> u32 {
        self.0.sgpr_count
    }

    /// Vector registers for each work-item.
    pub fn vgpr_count(&self) -> u32 {
        self.0.vgpr_count
    }

    /// Accumulation registers for each work-item.
    pub fn agpr_count(&self) -> u32 {
        self.0.agpr_count
    }

    /// The number of scalar register spills.
    pub fn sgpr_spill_count(&self) -> u32 {
        self.0.sgpr_spill_count
    }

    /// The number of vector register spills.
    pub fn vgpr_spill_count(&self) -> u32 {
        self.0.vgpr_spill_count
    }
}
