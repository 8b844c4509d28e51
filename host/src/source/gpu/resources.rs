//! All that is allocated in one context. It is made and freed on the waiter's thread.

use std::sync::Arc;

use cudarc::driver::sys::CUdevice;

use super::clock::DeviceClock;
use super::driver::{Context, Driver, Failure, OwnedStream};
use super::kernels::Kernels;
use super::pool::Pool;

/// The resources of one context. Work in flight holds an `Arc` of them, and leaks it if the work is never
/// seen to finish. So the holder of the only reference may free them.
pub(super) struct Resources {
    pub(super) driver: Driver,
    pub(super) context: Context,
    pub(super) device: CUdevice,
    pub(super) pool: Pool,
    /// For tensors that come without a stream.
    pub(super) stream: OwnedStream,
    pub(super) kernels: Option<Kernels>,
    pub(super) clock: Option<Arc<DeviceClock>>,
}

impl Resources {
    /// Fails if the stream or the pool cannot be created. Missing kernels or timers only cause a warning.
    pub(super) fn new(
        driver: Driver,
        context: Context,
        pool_size: usize,
    ) -> Result<Arc<Self>, Failure> {
        let _current = driver.enter(context)?;
        let device = driver.current_device()?;
        let stream = driver.create_stream()?;
        let pool = Pool::new(driver, pool_size)?;
        let kernels = Kernels::load(driver, device).inspect_err(|failure| {
            log::warn!("GPU {device} has no kernels, so only a tensor that is copied has statistics: {failure}");
        });
        let clock = DeviceClock::new(driver).inspect_err(|failure| {
            log::warn!("spans on GPU {device} get no device time: {failure}")
        });
        Ok(Arc::new(Self {
            driver,
            context,
            device,
            pool,
            stream,
            kernels: kernels.ok(),
            clock: clock.ok().map(Arc::new),
        }))
    }

    /// Frees everything, or says why the pinned memory stays allocated.
    pub(super) fn free(self: Arc<Self>) -> Result<(), String> {
        let _current = match self.driver.enter(self.context) {
            Ok(current) => current,
            Err(failure) => {
                std::mem::forget(self);
                return Err(failure.to_string());
            }
        };
        let resources = Arc::try_unwrap(self).map_err(|in_use| {
            std::mem::forget(in_use);
            "work that uses it may still run"
        })?;
        // SAFETY: nothing else has a reference, so nothing is in flight.
        unsafe { resources.pool.free(resources.driver) }.map_err(|failure| failure.to_string())
    }
}
