//! Threads that each run one single-threaded runtime.

use std::io;

use tokio::runtime::{Builder, LocalRuntime};

pub fn runtime() -> io::Result<LocalRuntime> {
    Builder::new_current_thread().enable_all().build_local(Default::default())
}

/// Runs the future that `work` makes on a new thread. It need not be `Send`.
pub fn spawn<F: Future<Output = ()>>(
    name: String,
    work: impl FnOnce() -> F + Send + 'static,
) -> io::Result<()> {
    let (failed, failure) = std::sync::mpsc::channel();
    std::thread::Builder::new().name(name).spawn(move || match runtime() {
        Ok(runtime) => {
            drop(failed);
            runtime.block_on(async { work().await });
        }
        Err(error) => drop(failed.send(error)),
    })?;
    failure.recv().map_or(Ok(()), Err)
}

/// Runs hyper's HTTP/2 tasks on the calling thread.
#[derive(Clone)]
pub struct LocalExecutor;

impl<F: Future + 'static> hyper::rt::Executor<F> for LocalExecutor {
    fn execute(&self, task: F) {
        tokio::task::spawn_local(task);
    }
}
