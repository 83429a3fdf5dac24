//! The simulator's code object loader, and the stubs that replace GPU code.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aqlhook_code_object::{LoadInfo, elf};
use bytemuck::{AnyBitPattern, Pod};

use super::backend::SimulatorBackend;
use super::{Gpu, Parameter};
use crate::aql::{KernelDispatch, Launch, Packet};
use crate::backend::Backend;
use crate::sync::ignore_poison;
use crate::{Arguments, CodeObject, Kernel, registry};

/// Each code object gets a range of this size, at a multiple of it.
const ADDRESS_SLOT_BYTES: u64 = 1 << 32;

/// The loaded code objects and kernel stubs. The mutex is std's, as in `SimulatorBackend`.
#[derive(Default)]
pub(super) struct SimulatorLoader {
    state: Mutex<SimulatorLoaderState>,
    /// Lets packets skip the lock in tests that have no stubs.
    has_kernel_stubs: AtomicBool,
}

#[derive(Default)]
struct SimulatorLoaderState {
    load_count: u64,
    /// Reused in LIFO order, so that tests exercise address reuse.
    free_slots: Vec<u64>,
    /// The address slot of each executable.
    slots_by_executable: BTreeMap<u64, u64>,
    /// Bodies for kernels that a plugin may load, by kernel name.
    plugin_kernel_bodies: Vec<(String, KernelBody)>,
    /// By `kernel_object`.
    kernel_stubs: BTreeMap<u64, KernelStub>,
}

#[derive(Clone)]
struct KernelStub {
    kernel: Kernel,
    duration: Option<Duration>,
    body: Option<KernelBody>,
}

type KernelBody = Arc<dyn Fn(&Call<'_>) + Send + Sync>;

impl SimulatorLoader {
    /// Assigns an address range and an executable handle to a code object.
    fn assign_load_address(&self, agent: u64, bytes: &[u8]) -> LoadInfo {
        let state = &mut *ignore_poison(self.state.lock());
        state.load_count += 1;
        let (executable, slot) =
            (state.load_count, state.free_slots.pop().unwrap_or(state.load_count));
        state.slots_by_executable.insert(executable, slot);
        let (base, addresses) = (slot * ADDRESS_SLOT_BYTES, elf::get_image_address_range(bytes));
        let size = addresses.end.saturating_sub(addresses.start).min(ADDRESS_SLOT_BYTES);
        let process = std::process::id();
        LoadInfo {
            agent,
            executable,
            address_range: base..base + size,
            load_delta: base.wrapping_sub(addresses.start) as i64,
            uri: format!("memory://{process}#offset={:p}&size={}", bytes.as_ptr(), bytes.len()),
        }
    }

    pub fn load_plugin_code_object(
        &self,
        agent: u64,
        bytes: &aqlhook_code_object::SharedBytes,
    ) -> LoadInfo {
        let load_info = self.assign_load_address(agent, (**bytes).as_ref());
        // The stubs read argument layouts from a code object of their own.
        let object = registry::CodeObject::new_plugin_owned(Arc::clone(bytes), load_info.clone());
        let (raw, state) = (object.as_raw(), &mut *ignore_poison(self.state.lock()));
        for (name, body) in &state.plugin_kernel_bodies {
            // SAFETY: `raw` points into `object`, which outlives the borrow.
            if let Some(kernel) = unsafe { CodeObject::from_raw_ref(&raw) }.kernel(name) {
                let body = Some(Arc::clone(body));
                state
                    .kernel_stubs
                    .insert(kernel.object(), KernelStub { kernel, duration: None, body });
            }
        }
        load_info
    }

    /// Frees an executable's addresses.
    pub fn unload_executable(&self, executable: u64) {
        let mut state = ignore_poison(self.state.lock());
        let Some(slot) = state.slots_by_executable.remove(&executable) else { return };
        state.free_slots.push(slot);
        let range = slot * ADDRESS_SLOT_BYTES..(slot + 1) * ADDRESS_SLOT_BYTES;
        let stubs = Vec::from_iter(state.kernel_stubs.extract_if(range, |_, _| true));
        // Unlock first: dropping a body runs arbitrary destructors.
        drop((state, stubs));
    }

    #[inline]
    fn find_kernel_stub(&self, packet: &Packet) -> Option<(Launch, KernelStub)> {
        let launch = self.has_kernel_stubs.load(Ordering::Relaxed).then(|| packet.launch())??;
        let state = ignore_poison(self.state.lock());
        Some((launch, state.kernel_stubs.get(&launch.kernel_object())?.clone()))
    }

    #[inline]
    pub fn get_kernel_duration(&self, packet: &Packet) -> Option<Duration> {
        self.find_kernel_stub(packet)?.1.duration
    }

    #[inline]
    pub fn execute_kernel(&self, backend: &SimulatorBackend, packet: &Packet) {
        if let Some((launch, KernelStub { kernel, body: Some(body), .. })) =
            self.find_kernel_stub(packet)
        {
            let kernargs = match kernel.kernarg_size() {
                0 => Vec::new(),
                size => backend.read(launch.kernarg_address(), size),
            };
            body(&Call { backend, kernel: &kernel, launch, kernargs: &kernargs });
        }
    }
}

impl Gpu {
    /// Loads a kernel in a code object of its own. `name` may be a mangled one.
    ///
    /// ```
    /// use aqlhook::sim::{Gpu, Parameter};
    ///
    /// let gpu = Gpu::new();
    /// let store = gpu
    ///     .define("store", &[Parameter::pointer("out"), Parameter::value::<f32>("value")])
    ///     .runs(|call| call.write(call.argument("out"), &[call.argument::<f32>("value")]));
    /// let (queue, out) = (gpu.queue(64), gpu.allocate(&[0f32]));
    /// queue.submit([store.dispatch((out, 2.5f32))]);
    /// gpu.run();
    /// assert_eq!(gpu.read::<f32>(out, 1), [2.5]);
    /// ```
    pub fn define(&self, name: &str, parameters: &[Parameter]) -> LoadedKernel {
        self.load_code_object(super::code_object([(name, parameters)])).kernel(name)
    }

    /// Like [`LoadedKernel::runs`], for a kernel of this name that a plugin will load from a
    /// [`CodeFile`](crate::CodeFile).
    pub fn bind(&self, name: &str, body: impl Fn(&Call<'_>) + Send + Sync + 'static) {
        let loader = &self.backend.loader;
        ignore_poison(loader.state.lock()).plugin_kernel_bodies.push((name.into(), Arc::new(body)));
        loader.has_kernel_stubs.store(true, Ordering::Relaxed);
    }

    /// Loads a code object on the first GPU, and notifies the plugins. Any queue can launch its
    /// kernels.
    pub fn load_code_object(&self, bytes: impl Into<Vec<u8>>) -> LoadedCode {
        self.load_code_object_on(Some(0), bytes.into())
    }

    /// Like [`Self::load_code_object`], on the GPU with this index, or for the whole program.
    pub fn load_code_object_on(&self, agent: Option<u32>, bytes: Vec<u8>) -> LoadedCode {
        let agent = agent.map_or(0, |index| self.backend.agents()[index as usize].handle);
        let load_info = self.backend.loader.assign_load_address(agent, &bytes);
        let object = registry::CodeObject::new(Arc::new(bytes), load_info);
        let raw = object.as_raw();
        // SAFETY: `raw` points into `object`, which outlives the borrow.
        let code_object = unsafe { CodeObject::from_raw_ref(&raw) }.clone();
        self.plugins.register_code_object(object);
        LoadedCode { gpu: self.clone(), code_object }
    }
}

/// A code object on a [`Gpu`]. It dereferences to what plugins see, and stays loaded when dropped.
#[derive(Clone)]
pub struct LoadedCode {
    gpu: Gpu,
    code_object: CodeObject,
}

impl LoadedCode {
    /// One of its kernels, by its mangled or demangled name.
    ///
    /// # Panics
    /// If it has no such kernel.
    pub fn kernel(&self, name: &str) -> LoadedKernel {
        let kernel = self.code_object.kernel(name);
        let kernel = kernel.unwrap_or_else(|| panic!("the code object has no kernel {name:?}"));
        LoadedKernel { code: self.clone(), kernel }
    }

    /// Unloads the code object, and notifies the plugins. The next load reuses its addresses.
    pub fn unload(&self) {
        let Self { gpu, code_object } = self;
        if gpu.plugins.unregister_executable(code_object.executable()) {
            gpu.backend.loader.unload_executable(code_object.executable());
        }
    }
}

impl Deref for LoadedCode {
    type Target = CodeObject;

    fn deref(&self) -> &CodeObject {
        &self.code_object
    }
}

/// A kernel on a [`Gpu`]. It dereferences to what plugins see, and stays loaded when dropped.
#[derive(Clone)]
pub struct LoadedKernel {
    code: LoadedCode,
    kernel: Kernel,
}

impl LoadedKernel {
    /// Makes each launch advance the GPU clock by `duration`, instead of `kernel_duration`.
    pub fn takes(self, duration: Duration) -> Self {
        self.update_stub(|stub| stub.duration = Some(duration))
    }

    /// Makes each launch call `body` instead of GPU code, before its signal completes.
    pub fn runs(self, body: impl Fn(&Call<'_>) + Send + Sync + 'static) -> Self {
        self.update_stub(|stub| stub.body = Some(Arc::new(body)))
    }

    fn update_stub(self, edit: impl FnOnce(&mut KernelStub)) -> Self {
        let loader = &self.code.gpu.backend.loader;
        let default_stub = KernelStub { kernel: self.kernel.clone(), duration: None, body: None };
        edit(
            ignore_poison(loader.state.lock())
                .kernel_stubs
                .entry(self.object())
                .or_insert(default_stub),
        );
        loader.has_kernel_stubs.store(true, Ordering::Relaxed);
        self
    }

    /// Builds a dispatch with the tuple `values` in new kernarg memory. Hidden arguments are zero.
    ///
    /// # Panics
    /// Unless the values match the kernel's arguments in number and size.
    #[track_caller]
    pub fn dispatch(&self, values: impl Arguments) -> KernelDispatch {
        let values = values.bytes();
        let (kernel, values) = (&self.kernel, values.as_ref());
        let explicit =
            Vec::from_iter(kernel.arguments().iter().filter(|argument| !argument.is_hidden()));
        let (expected, actual) = (explicit.len(), values.len());
        assert!(expected == actual, "{kernel} takes {expected} arguments, not {actual}");
        let mut kernargs = vec![0u8; kernel.kernarg_size()];
        for (index, (argument, value)) in explicit.into_iter().zip(values).enumerate() {
            let (expected, actual) = (argument.size(), value.len());
            assert!(
                expected == actual,
                "argument {index} of {kernel} has {expected} bytes, not {actual}"
            );
            kernargs[argument.range()].copy_from_slice(value);
        }
        let descriptor = kernel.descriptor().expect("a loaded kernel is named");
        KernelDispatch {
            kernarg_address: self.code.gpu.allocate(&kernargs),
            group_segment_size: descriptor.group_segment_fixed_size,
            private_segment_size: descriptor.private_segment_fixed_size,
            ..KernelDispatch::new(kernel.object())
        }
    }

    /// Unloads its code object, as [`LoadedCode::unload`] does.
    pub fn unload(&self) {
        self.code.unload();
    }
}

impl Deref for LoadedKernel {
    type Target = Kernel;

    fn deref(&self) -> &Kernel {
        &self.kernel
    }
}

/// One launch, as passed to the closure of [`LoadedKernel::runs`] or [`Gpu::bind`].
pub struct Call<'a> {
    backend: &'a SimulatorBackend,
    kernel: &'a Kernel,
    launch: Launch,
    kernargs: &'a [u8],
}

impl Call<'_> {
    /// The packet that the hardware queue received.
    pub fn launch(&self) -> Launch {
        self.launch
    }

    /// The kernarg bytes of the launch.
    pub fn kernargs(&self) -> &[u8] {
        self.kernargs
    }

    /// The value of the argument with this name. Read a pointer as a `u64`.
    ///
    /// # Panics
    /// Unless the kernel has such an argument, of the size of a `T`.
    #[track_caller]
    pub fn argument<T: AnyBitPattern>(&self, name: &str) -> T {
        let found = self
            .kernel
            .read_arguments(self.kernargs)
            .find(|argument| argument.name() == Some(name));
        let Some(value) = found.and_then(|value| value.get()) else {
            panic!("{} has no argument {name:?} of {} bytes", self.kernel, size_of::<T>())
        };
        value
    }

    /// As [`Gpu::read`].
    pub fn read<T: Pod>(&self, address: u64, count: usize) -> Vec<T> {
        self.backend.read(address, count)
    }

    /// As [`Gpu::write`].
    pub fn write<T: Pod>(&self, address: u64, values: &[T]) {
        self.backend.write(address, values);
    }
}
