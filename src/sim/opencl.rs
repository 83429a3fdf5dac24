//! OpenCL support for the benchmarks and loom models, which emulate an OpenCL runtime.

use std::sync::Arc;

use super::Gpu;
use crate::host::opencl::Observer;

impl Gpu {
    /// Creates the observer that the loaded plugins would get if OpenCL were initialized now.
    #[doc(hidden)]
    pub fn observe_opencl(&self) -> Option<Arc<Observer>> {
        Observer::for_plugins(&self.plugins)
    }
}
