//! The checks of each rule. Addresses and handles in a packet are dereferenced only by the host.

use std::fmt;

use aqlhook::aql::{Barrier, FenceScope, KernelDescriptor, Kind, PacketType, Signal};
use aqlhook::{Dispatch, Input, Kernel, Queue};

use crate::{Rule, ValidatorState, lock};

/// HSA's minimum alignment of kernel arguments.
const KERNARG_ALIGNMENT: u64 = 16;
/// The bits of `setup` that hold the number of dimensions.
const DIMENSION_BITS: u16 = 3;
/// HIP launches its copy and fill kernels with larger workgroups than their metadata allows.
const HIP_BUILTIN_KERNEL_PREFIX: &str = "__amd_rocclr_";

pub struct PacketChecker<'a> {
    pub state: &'a ValidatorState,
    pub queue: &'a Queue,
    pub input: Input<'a>,
}

/// Reports `subject`, followed by a formatted problem, unless the condition holds.
macro_rules! require {
    ($checker:expr, $condition:expr, $rule:ident, $subject:expr, $($problem:tt)+) => {{
        let is_valid: bool = $condition;
        if !is_valid {
            $checker.report_finding(Rule::$rule, $subject, format_args!($($problem)+));
        }
    }};
}

impl PacketChecker<'_> {
    #[cold]
    fn report_finding(&self, rule: Rule, subject: &'static str, problem: impl fmt::Display) {
        lock(&self.state.findings).add_finding((rule, subject), self.queue, self.input, problem);
    }

    pub fn check_packet(&self) {
        match self.input.kind() {
            Kind::KernelDispatch(packet) => {
                // HIP keeps a correlation id in `reserved2`.
                self.check_reserved_field("reserved0", packet.reserved0);
                self.check_reserved_field(
                    "the reserved part of setup",
                    packet.setup & !DIMENSION_BITS,
                );
            }
            Kind::ExtendedDispatch(packet) => {
                self.check_reserved_field("reserved0", packet.reserved0);
                self.check_signal("the dependency signal", packet.dependency_signal);
            }
            Kind::BarrierAnd(barrier) => self.check_barrier(barrier),
            Kind::BarrierOr(barrier) => {
                self.check_barrier(barrier);
                let can_end = barrier.dependencies.iter().any(|signal| signal.is_some());
                require!(
                    self,
                    can_end,
                    EndlessBarrier,
                    "a barrier-OR",
                    "with no signal never ends"
                );
            }
            Kind::BarrierValue(wait) => {
                // HIP leaves this packet's reserved fields uninitialised.
                let (is_known, number) = (wait.condition.holds(0, 0).is_some(), wait.condition.0);
                require!(self, is_known, Reserved, "the condition", "is {number}, not 0 to 3");
                self.check_signal("the awaited signal", wait.signal);
            }
            Kind::Pm4IndirectBuffer(_) => {}
            _ => return self.report_unknown_format(),
        }
        let header = self.input.header();
        self.check_reserved_field("the reserved part of the header", header.reserved());
        for (fence, scope) in
            [("the acquire fence", header.acquire()), ("the release fence", header.release())]
        {
            require!(self, scope != FenceScope::Reserved, Reserved, fence, "has the scope 3");
        }
        self.check_signal(
            "the completion signal",
            self.input.completion_signal().unwrap_or_default(),
        );
        if let Some(dispatch) = self.input.dispatch() {
            self.check_geometry(&dispatch);
            match dispatch.kernel().descriptor() {
                Some(descriptor) => self.check_against_kernel(&dispatch, descriptor),
                None => self.check_unnamed_kernel(dispatch.kernel_object()),
            }
        }
    }

    fn report_unknown_format(&self) {
        match self.input.header().packet_type() {
            PacketType::VENDOR_SPECIFIC => {
                let problem = format!("{} is unknown to aqlhook", self.input.bytes()[2]);
                self.report_finding(Rule::VendorFormat, "the vendor format", problem);
            }
            other => {
                let problem = format!("{other:?} is not valid on a GPU");
                self.report_finding(Rule::PacketType, "the packet type", problem);
            }
        }
    }

    fn check_reserved_field(&self, field: &'static str, value: impl Into<u64>) {
        let value = value.into();
        require!(self, value == 0, Reserved, field, "is {value:#x}, and must be 0");
    }

    fn check_signal(&self, role: &'static str, signal: Signal) {
        let is_live = !signal.is_some() || self.state.host.signal_value(signal).is_some();
        require!(self, is_live, Signal, role, "{signal} has been destroyed, or never was a signal");
    }

    fn check_barrier(&self, barrier: &Barrier) {
        self.check_reserved_field("reserved0", barrier.reserved0);
        self.check_reserved_field("reserved1", barrier.reserved1);
        self.check_reserved_field("reserved2", barrier.reserved2);
        for signal in barrier.dependencies {
            self.check_signal("the awaited signal", signal);
        }
    }

    fn check_geometry(&self, dispatch: &Dispatch<'_>) {
        let (grid, workgroup) = (dispatch.grid_size(), dispatch.workgroup_size());
        let (dimension_count, agent) = (usize::from(dispatch.dimensions()), self.queue.agent());
        require!(
            self,
            dimension_count > 0,
            Dimensions,
            "the number of dimensions",
            "is 0, not 1 to 3"
        );
        let mut unused = grid.into_iter().zip(workgroup).skip(dimension_count);
        let are_unused_sizes_one = dimension_count == 0 || unused.all(|sizes| sizes == (1, 1));
        require!(
            self,
            are_unused_sizes_one,
            Dimensions,
            "each size",
            "past dimension {dimension_count} must be 1"
        );

        let (size, limit) = (count_work_items(dispatch), u64::from(agent.max_workgroup_size()));
        let fits = (1..=limit).contains(&size);
        let subject = "the workgroup";
        require!(self, fits, WorkgroupSize, subject, "has {size} work-items, not 1 to {limit}");
        require!(self, !grid.contains(&0), EmptyGrid, "the grid", "has no work-items");

        let (lds, limit) = (dispatch.group_segment_size(), agent.max_group_segment_size());
        require!(
            self,
            lds <= limit,
            LdsLimit,
            "the LDS size",
            "is {lds}; the GPU has {limit} bytes"
        );
    }

    fn check_against_kernel(&self, dispatch: &Dispatch<'_>, descriptor: &KernelDescriptor) {
        for (subject, actual, required) in [
            ("the LDS size", dispatch.group_segment_size(), descriptor.group_segment_fixed_size),
            (
                "the scratch size",
                dispatch.private_segment_size(),
                descriptor.private_segment_fixed_size,
            ),
        ] {
            let suffices = actual >= required;
            require!(
                self,
                suffices,
                SegmentSize,
                subject,
                "is {actual}; the kernel needs {required}"
            );
        }
        self.check_kernargs(dispatch.kernel(), dispatch.kernarg_address());

        let is_hip_builtin =
            dispatch.kernel().mangled_name().starts_with(HIP_BUILTIN_KERNEL_PREFIX);
        let Some(metadata) = dispatch.kernel().metadata().filter(|_| !is_hip_builtin) else {
            return;
        };
        let (size, limit) = (count_work_items(dispatch), u64::from(metadata.max_workgroup_size()));
        // `check_geometry` has already reported a size above the GPU's limit.
        let is_within_gpu_limit = size <= self.queue.agent().max_workgroup_size().into();
        let (fits, subject) =
            (limit == 0 || size <= limit || !is_within_gpu_limit, "the workgroup");
        require!(
            self,
            fits,
            WorkgroupSize,
            subject,
            "has {size} work-items; the kernel allows {limit}"
        );
        if let Some(required @ [x, y, z]) = metadata.required_workgroup_size() {
            let matches = dispatch.workgroup_size().map(u32::from) == required;
            require!(
                self,
                matches,
                WorkgroupSize,
                "each workgroup",
                "must be {x}x{y}x{z} for this kernel"
            );
        }
    }

    fn check_kernargs(&self, kernel: &Kernel, address: u64) {
        let (size, subject) = (kernel.kernarg_size(), "the kernarg address");
        if size > 0 {
            require!(
                self,
                address != 0,
                Kernarg,
                subject,
                "is null; the kernel takes {size} bytes"
            );
            let declared =
                kernel.metadata().map_or(0, |metadata| metadata.kernarg_alignment() as u64);
            let alignment = declared.max(KERNARG_ALIGNMENT);
            let is_aligned = address.is_multiple_of(alignment);
            require!(
                self,
                is_aligned,
                Kernarg,
                subject,
                "{address:#x} is not aligned to {alignment}"
            );
        }
    }

    fn check_unnamed_kernel(&self, object: u64) {
        let problem = match self.state.host.code_object_at(object) {
            // The code object's symbols could not be read, so `object` may be a valid kernel.
            Some(code) if code.kernel_count() == 0 => return,
            Some(code) => format!("{object:#x} is in {code}, but is no kernel's descriptor"),
            None if object == 0 => "is null".into(),
            None => match lock(&self.state.unloaded_kernels).find_name(object) {
                Some(kernel) => format!("{object:#x} has been unloaded; it was {kernel}"),
                None => format!("{object:#x} is in no code object that is loaded and frozen"),
            },
        };
        self.report_finding(Rule::Kernel, "the kernel object", problem);
    }
}

fn count_work_items(dispatch: &Dispatch<'_>) -> u64 {
    dispatch.workgroup_size().into_iter().map(u64::from).product()
}
