//! The ROCr signals that aqlhook owns: the doorbells of shadow queues, the signals that schedule
//! jobs, and the pool of completion signals.

pub(crate) mod doorbell_table;
pub(crate) mod pool;
pub(crate) mod watcher;
