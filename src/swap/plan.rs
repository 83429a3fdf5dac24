//! How a dispatch of one kernel becomes a dispatch of another.

use std::ops::Range;

use super::DeclineReason;
use super::hidden_argument::HiddenArgument;
use crate::abi::{ARGUMENT_DYNAMIC_SHARED_POINTER, ARGUMENT_HIDDEN, MAX_KERNARG_BYTES, RawQueue};
use crate::aql::Launch;
use crate::registry::kernel::{Kernel, KernelParameter};

/// The alignment of OpenCL's widest type, so that a `local` pointer stays aligned when it moves.
const LDS_POINTER_ALIGNMENT: u32 = 128;
/// The alignment of a pooled buffer.
const BUFFER_ALIGNMENT: usize = 64;

/// One launch that a plan is applied to.
pub struct LaunchRequest<'a> {
    pub launch: Launch,
    /// The original's arguments, as far as they may be read.
    pub kernargs: &'a [u8],
    pub queue: &'a RawQueue,
    /// Whether all of its workgroups must be on the GPU at once.
    pub is_cooperative: bool,
}

/// It holds only numbers, so it keeps neither kernel alive.
pub struct LaunchPlan {
    mapping: KernargMapping,
    kernel_object: u64,
    kernarg_alignment: usize,
    buffer_size: usize,
    /// The original's fixed LDS, and where the dynamic part starts for the clone.
    dynamic_lds_offsets: (u32, u32),
    private_segment_size: u32,
    max_workgroup_size: u32,
    required_workgroup_size: [u32; 3],
    /// Set if fewer of the clone's workgroups may fit on the GPU than of the original's.
    occupancy_error: Option<DeclineReason>,
    value_size_error: DeclineReason,
    workgroup_size_error: DeclineReason,
    lds_size_error: DeclineReason,
    unreadable_kernargs_error: DeclineReason,
    pub unloaded_error: DeclineReason,
}

/// Where each of the clone's arguments comes from.
#[derive(Default)]
struct KernargMapping {
    /// From the original's bytes to an offset. Adjacent ranges are merged, as device memory reads
    /// slowly.
    copies: Vec<(Range<usize>, usize)>,
    /// How far the copies reach in the original's bytes.
    source_size: usize,
    hidden_arguments: Vec<(HiddenArgument, Range<usize>)>,
    /// The offsets of pointers into the dynamic LDS.
    lds_pointer_offsets: Vec<usize>,
    value_ranges: Vec<Range<usize>>,
}

impl KernargMapping {
    fn new(original: &[KernelParameter], clone: &[KernelParameter]) -> Result<Self, String> {
        let is_hidden = |parameter: &&KernelParameter| parameter.kind == ARGUMENT_HIDDEN;
        let (original_hidden, original_parameters): (Vec<_>, Vec<_>) =
            original.iter().partition(is_hidden);
        let (clone_hidden, clone_parameters): (Vec<_>, Vec<_>) = clone.iter().partition(is_hidden);
        let Some((shared, extra)) = clone_parameters.split_at_checked(original_parameters.len())
        else {
            let (clone_parameters, original_parameters) =
                (clone_parameters.len(), original_parameters.len());
            return Err(format!(
                "the clone takes {clone_parameters} arguments, and the original {original_parameters}"
            ));
        };

        let mut mapping = Self::default();
        for (index, (from, to)) in original_parameters.into_iter().zip(shared).enumerate() {
            if !from.is_compatible_with(to) {
                return Err(format!("argument {index} is {to} in the clone, and {from} here"));
            }
            mapping.add_copy(from, to);
            if to.kind == ARGUMENT_DYNAMIC_SHARED_POINTER && to.range.len() >= size_of::<u32>() {
                mapping.lds_pointer_offsets.push(to.range.start);
            }
        }
        mapping.value_ranges = extra.iter().map(|parameter| parameter.range.clone()).collect();
        for to in clone_hidden.into_iter().filter(|parameter| parameter.value_kind != "hidden_none")
        {
            match (
                original_hidden.iter().find(|from| from.is_compatible_with(to)),
                HiddenArgument::from_value_kind(to.value_kind),
            ) {
                (Some(from), _) => mapping.add_copy(from, to),
                (None, Some(hidden)) if to.range.len() <= size_of::<u64>() => {
                    mapping.hidden_arguments.push((hidden, to.range.clone()));
                }
                _ => {
                    let kind = to.value_kind;
                    return Err(format!(
                        "the kernel requires {kind}, which the launch does not have"
                    ));
                }
            }
        }
        Ok(mapping)
    }

    fn add_copy(&mut self, from: &KernelParameter, to: &KernelParameter) {
        let (from, to) = (from.range.clone(), to.range.start);
        self.source_size = self.source_size.max(from.end);
        match self.copies.last_mut() {
            Some((last, offset)) if last.end == from.start && *offset + last.len() == to => {
                last.end = from.end;
            }
            _ => self.copies.push((from, to)),
        }
    }
}

/// Refuses a clone that would not see what the original sees.
fn check_code_object_compatibility(original: &Kernel, clone: &Kernel) -> Result<(), String> {
    let (original_code_object, clone_code_object) = (original.code_object(), clone.code_object());
    if original_code_object.id() == clone_code_object.id() {
        return Ok(());
    }
    if original_code_object.agent() != clone_code_object.agent() {
        return Err("the clone is loaded for another GPU".into());
    }
    // The runtime would print with the format strings of the original's code object.
    if clone
        .collect_parameters()
        .iter()
        .flatten()
        .any(|parameter| parameter.value_kind == "hidden_printf_buffer")
    {
        return Err("the clone uses buffered printf from another code object".into());
    }
    match clone_code_object.variables().find_mutable_duplicate(original_code_object.variables()) {
        Some(name) => Err(format!(
            "the clone's code object has its own copy of the variable `{name}`; declare it extern"
        )),
        None => Ok(()),
    }
}

/// Whether the clone takes more of something that limits how many workgroups run at once.
fn uses_more_resources(clone: &Kernel, original: &Kernel) -> bool {
    let get_resource_usage = |kernel: &Kernel| {
        let (descriptor, registers) = (&kernel.descriptor, kernel.descriptor.compute_pgm_rsrc1);
        [
            registers.granulated_workitem_vgpr_count().into(),
            registers.granulated_wavefront_sgpr_count().into(),
            descriptor.group_segment_fixed_size,
            descriptor.private_segment_fixed_size,
        ]
    };
    get_resource_usage(clone)
        .iter()
        .zip(get_resource_usage(original))
        .any(|(&clone, original)| clone > original)
}

impl LaunchPlan {
    /// With no original, all of the kernel's arguments are the plugin's values.
    #[cold]
    pub(crate) fn new(original: Option<&Kernel>, clone: &Kernel) -> Result<Self, String> {
        let original_parameters = original.map_or(Some(Vec::new()), Kernel::collect_parameters);
        let original_parameters =
            original_parameters.ok_or("the original kernel has no metadata")?;
        let (metadata, clone_parameters) =
            clone.metadata().zip(clone.collect_parameters()).ok_or("the clone has no metadata")?;
        let mapping = KernargMapping::new(&original_parameters, &clone_parameters)?;
        let name = if original.is_some() { "the clone" } else { "the kernel" };
        let has_stack =
            |kernel: &Kernel| kernel.descriptor.kernel_code_properties.uses_dynamic_stack();
        if has_stack(clone) && !original.is_some_and(has_stack) {
            return Err(format!(
                "{name} needs a dynamic stack, and the launch has no room for one"
            ));
        }
        if let Some(original) = original {
            check_code_object_compatibility(original, clone)?;
        }

        let descriptor = &clone.descriptor;
        // Firmware reads the preloaded words, even where they reach past the last argument.
        let preload = descriptor.kernarg_preload;
        let preloaded = 4 * (usize::from(preload.offset()) + usize::from(preload.length()));
        let alignment =
            (metadata.kernarg_alignment as usize).max(BUFFER_ALIGNMENT).next_power_of_two();
        let size = clone.kernarg_size().max(preloaded).next_multiple_of(BUFFER_ALIGNMENT)
            + (alignment - BUFFER_ALIGNMENT);
        if size > MAX_KERNARG_BYTES {
            return Err(format!(
                "{size} bytes of arguments exceed the {MAX_KERNARG_BYTES} allowed"
            ));
        }

        let fixed = original.map_or(0, |kernel| kernel.descriptor.group_segment_fixed_size);
        let mut start = descriptor.group_segment_fixed_size;
        if !mapping.lds_pointer_offsets.is_empty() {
            let shift = start.saturating_sub(fixed).checked_next_multiple_of(LDS_POINTER_ALIGNMENT);
            start = fixed.saturating_add(shift.unwrap_or(u32::MAX));
        }
        let sizes = Vec::from_iter(mapping.value_ranges.iter().map(Range::len));
        let (max_workgroup_size, required) =
            (metadata.max_workgroup_size, metadata.required_workgroup_size);
        let occupancy_error =
            original.filter(|original| uses_more_resources(clone, original)).map(|_| {
                DeclineReason::new(
                    "the launch is cooperative, and the clone takes more registers, LDS or scratch",
                )
            });
        Ok(Self {
            mapping,
            kernel_object: clone.kernel_object(),
            kernarg_alignment: alignment,
            buffer_size: size,
            dynamic_lds_offsets: (fixed, start),
            private_segment_size: descriptor.private_segment_fixed_size,
            max_workgroup_size: if max_workgroup_size == 0 { u32::MAX } else { max_workgroup_size },
            required_workgroup_size: required,
            occupancy_error,
            value_size_error: DeclineReason::new(format!(
                "{name} expects arguments of {sizes:?} bytes from the plugin, which passed other sizes"
            )),
            workgroup_size_error: DeclineReason::new(match required {
                [0, 0, 0] => {
                    format!("{name} allows {max_workgroup_size} work-items in a workgroup at most")
                }
                [x, y, z] => format!("{name} allows only workgroups of {x}x{y}x{z}"),
            }),
            lds_size_error: DeclineReason::new(format!(
                "{name} has {start} bytes of LDS, which with the dynamic part is more than the GPU has"
            )),
            unreadable_kernargs_error: DeclineReason::new(
                "the launch has no arguments that can be read",
            ),
            unloaded_error: DeclineReason::new(format!("{name} has been unloaded")),
        })
    }

    /// The size of the buffer that [`Self::build_launch`] needs. A multiple of 64.
    pub fn buffer_size(&self) -> usize {
        self.buffer_size
    }

    /// How many of the original's argument bytes the clone's arguments are copied from.
    pub fn source_size(&self) -> usize {
        self.mapping.source_size
    }

    fn get_dynamic_lds_size(&self, launch: &Launch) -> u32 {
        launch.group_segment_size().saturating_sub(self.dynamic_lds_offsets.0)
    }

    /// Whether the plan suits a launch, and values of these sizes.
    #[inline]
    pub fn check_request(
        &self,
        LaunchRequest { launch, kernargs, queue, is_cooperative }: &LaunchRequest<'_>,
        value_sizes: impl Iterator<Item = usize>,
    ) -> Result<(), &DeclineReason> {
        let workgroup = launch.workgroup_size().map(u32::from);
        let work_items: u64 = workgroup.map(u64::from).iter().product();
        let lds = self.dynamic_lds_offsets.1.saturating_add(self.get_dynamic_lds_size(launch));
        if !value_sizes.eq(self.mapping.value_ranges.iter().map(Range::len)) {
            Err(&self.value_size_error)
        } else if work_items > self.max_workgroup_size.into()
            || ![[0; 3], workgroup].contains(&self.required_workgroup_size)
        {
            Err(&self.workgroup_size_error)
        } else if lds > queue.agent().max_group_segment_size {
            Err(&self.lds_size_error)
        } else if kernargs.len() < self.mapping.source_size {
            Err(&self.unreadable_kernargs_error)
        } else {
            self.occupancy_error.as_ref().filter(|_| *is_cooperative).map_or(Ok(()), Err)
        }
    }

    /// Writes the arguments of a checked launch into a zeroed buffer, and returns the new launch.
    #[inline]
    pub fn build_launch<'v>(
        &self,
        LaunchRequest { launch, kernargs, queue, .. }: &LaunchRequest<'_>,
        values: impl Iterator<Item = &'v [u8]>,
        buffer: &mut [u8],
    ) -> Launch {
        self.copy_arguments(kernargs, buffer);
        let (buffer, dynamic) = (self.align_buffer(buffer), self.get_dynamic_lds_size(launch));
        for (to, value) in self.mapping.value_ranges.iter().zip(values) {
            buffer[to.clone()].copy_from_slice(value);
        }
        for (hidden, to) in &self.mapping.hidden_arguments {
            let value = hidden.compute_value(launch, dynamic, queue.handle as u64).to_le_bytes();
            buffer[to.clone()].copy_from_slice(&value[..to.len()]);
        }
        launch
            .with_kernel_object(self.kernel_object)
            .with_kernarg_address(buffer.as_ptr() as u64)
            .with_group_segment_size(self.dynamic_lds_offsets.1 + dynamic)
            .with_private_segment_size(launch.private_segment_size().max(self.private_segment_size))
    }

    /// The part of [`Self::build_launch`] that depends on the original's arguments. It can be
    /// repeated.
    #[inline]
    pub fn copy_arguments(&self, kernargs: &[u8], buffer: &mut [u8]) {
        let buffer = self.align_buffer(buffer);
        for (from, to) in &self.mapping.copies {
            buffer[*to..][..from.len()].copy_from_slice(&kernargs[from.clone()]);
        }
        for &offset in &self.mapping.lds_pointer_offsets {
            let pointer =
                buffer[offset..].first_chunk_mut().expect("the mapping has checked its size");
            *pointer = u32::from_le_bytes(*pointer)
                .wrapping_add(self.dynamic_lds_offsets.1 - self.dynamic_lds_offsets.0)
                .to_le_bytes();
        }
    }

    #[inline]
    fn align_buffer<'a>(&self, buffer: &'a mut [u8]) -> &'a mut [u8] {
        let padding = buffer.as_ptr().addr().wrapping_neg() & (self.kernarg_alignment - 1);
        &mut buffer[padding..]
    }
}
