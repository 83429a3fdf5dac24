//! The state that all queues and plugins of one backend share.

use std::sync::Arc;

use crate::backend::Backend;
use crate::completion::{ApplicationSignals, CompletionExecutor, HardwareQueueRegistry};
use crate::executor::TaskOrder;
use crate::registry::{KernelRegistry, OpenclCallTable};

pub struct SharedState {
    pub backend: Arc<dyn Backend>,
    pub kernels: Arc<KernelRegistry>,
    pub opencl_calls: Arc<OpenclCallTable>,
    pub application_signals: Arc<ApplicationSignals>,
    pub hardware_queues: HardwareQueueRegistry,
    pub executor: Arc<CompletionExecutor>,
}

impl SharedState {
    pub fn new(backend: Arc<dyn Backend>) -> Arc<Self> {
        let executor = CompletionExecutor::new(Arc::clone(&backend));
        Arc::new(Self {
            backend,
            kernels: Arc::default(),
            opencl_calls: Arc::default(),
            application_signals: ApplicationSignals::new(&executor),
            hardware_queues: HardwareQueueRegistry::default(),
            executor,
        })
    }

    /// Runs `task` on the callback executor, after all earlier tasks. The argument of `task` is
    /// true if completions are still awaited.
    pub fn post_task(&self, order: TaskOrder, task: impl FnOnce(bool) + Send + 'static) {
        self.post_tasks(order, [task]);
    }

    /// Like [`Self::post_task`], with no other task between `tasks`.
    ///
    /// Buffered OpenCL events are delivered before [`TaskOrder::AfterCompletions`] tasks.
    pub fn post_tasks<T: FnOnce(bool) + Send + 'static>(
        &self,
        order: TaskOrder,
        tasks: impl IntoIterator<Item = T>,
    ) {
        if order == TaskOrder::AfterCompletions {
            self.opencl_calls.flush_events();
        }
        self.executor.enqueue_tasks(order, tasks);
    }
}
