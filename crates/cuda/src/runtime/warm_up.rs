//! A thread's switch that makes its calls compile their kernels, and launch none.

use std::cell::Cell;

thread_local!(static IS_WARMING_UP: Cell<bool> = const { Cell::new(false) });

/// Whether this thread is within [`warm_up`].
pub fn is_warming_up() -> bool {
    IS_WARMING_UP.get()
}

/// Calls `function` with the switch on. Other threads go on running their kernels.
pub fn warm_up<T>(function: impl FnOnce() -> T) -> T {
    /// After a panic too.
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_WARMING_UP.set(self.0);
        }
    }
    let _restore = Restore(IS_WARMING_UP.replace(true));
    function()
}
