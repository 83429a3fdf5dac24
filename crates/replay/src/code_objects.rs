//! The code objects of a replay. Each contains the kernels that the capture launches from it.

use std::collections::HashSet;
use std::rc::Rc;

use aqlhook::sim::{Gpu, KernelImage, LoadedCode, code_object_of};
use aqlhook_capture_format::format::{Kernel, Load};
use rustc_hash::FxHashMap;

#[derive(Default)]
pub(crate) struct ReplayCodeObjects {
    /// The code objects that are not loaded yet, by id.
    pending_code_objects: FxHashMap<u64, PendingCodeObject>,
    /// Deduplicates images, because a program may load the same kernel many times.
    interned_images: HashSet<Rc<KernelImage>>,
    loaded_code_objects: FxHashMap<u64, (LoadedCode, Vec<u64>)>,
    /// The `kernel_object` address of each loaded kernel, by kernel id.
    kernel_objects: FxHashMap<u64, u64>,
}

#[derive(Default)]
struct PendingCodeObject {
    target: String,
    /// Pairs of kernel id and image.
    kernels: Vec<(u64, Rc<KernelImage>)>,
}

impl ReplayCodeObjects {
    pub fn add_kernel(&mut self, kernel: Kernel) {
        let PendingCodeObject { target, kernels } =
            self.pending_code_objects.entry(kernel.code_object).or_default();
        target.clone_from(&kernel.target);
        let (id, image) = (kernel.id, Rc::new(kernel.into_image()));
        let image = self.interned_images.get(&image).cloned().unwrap_or(image);
        self.interned_images.insert(Rc::clone(&image));
        kernels.push((id, image));
    }

    pub fn load_code_object(&mut self, gpu: &Gpu, load: &Load) {
        let PendingCodeObject { target, kernels } =
            self.pending_code_objects.remove(&load.id).unwrap_or_default();
        let bytes =
            code_object_of(&target, load.version, kernels.iter().map(|(_, image)| &**image));
        let code = gpu.load_code_object_on(load.agent, bytes);
        let kernel_ids = Vec::from_iter(kernels.iter().map(|(id, _)| *id));
        self.kernel_objects
            .extend(kernel_ids.iter().copied().zip(code.kernels().map(|kernel| kernel.object())));
        self.loaded_code_objects.insert(load.id, (code, kernel_ids));
    }

    /// Removes the code object `id` and returns it. The caller unloads it.
    pub fn remove_code_object(&mut self, id: u64) -> Option<LoadedCode> {
        let (code, kernel_ids) = self.loaded_code_objects.remove(&id)?;
        for kernel_id in &kernel_ids {
            self.kernel_objects.remove(kernel_id);
        }
        Some(code)
    }

    /// Returns the `kernel_object` address that `kernel_id` has in the simulator.
    #[inline]
    pub fn get_kernel_object(&self, kernel_id: u64) -> Option<u64> {
        self.kernel_objects.get(&kernel_id).copied()
    }
}
