//! The thread counts of the math libraries that a plugin links.
//!
//! OpenMP and MKL keep a count for each thread. A worker serves predictors with different budgets,
//! and a caller's own thread runs kernels too, so each call sets the count and puts the old one back.

use std::ffi::c_int;

use dlopen2::raw::Library;

type Set = unsafe extern "C" fn(c_int);
type Get = unsafe extern "C" fn() -> c_int;
/// Sets a count, and returns the one before.
type Swap = unsafe extern "C" fn(c_int) -> c_int;

#[derive(Clone, Copy, Default)]
pub(crate) struct MathLibraries {
    openmp: Option<(Get, Set)>,
    mkl: Option<Swap>,
}

impl MathLibraries {
    /// Looks in the library and in those that it depends on, none of which may ever be unloaded.
    pub(super) fn of(library: &Library) -> Self {
        // SAFETY: these are the types that OpenMP's standard and MKL's `mkl_service.h` give them.
        unsafe {
            let get = library.symbol("omp_get_max_threads").ok();
            Self {
                openmp: get.zip(library.symbol("omp_set_num_threads").ok()),
                mkl: library.symbol("MKL_Set_Num_Threads_Local").ok(),
            }
        }
    }

    /// Runs a plugin's callback, which does not unwind, with the counts of this thread at `threads`.
    #[inline]
    pub(crate) fn limit<T>(&self, threads: usize, callback: impl FnOnce() -> T) -> T {
        if self.openmp.is_none() && self.mkl.is_none() {
            return callback();
        }
        let threads = c_int::try_from(threads).unwrap_or(c_int::MAX);
        let earlier = self.swap((threads, threads));
        let result = callback();
        self.swap(earlier);
        result
    }

    /// Sets OpenMP's count and MKL's, and returns the earlier ones.
    fn swap(&self, (openmp, mkl): (c_int, c_int)) -> (c_int, c_int) {
        // SAFETY: the libraries are still loaded, and each call touches only this thread's count.
        unsafe {
            let earlier = self.openmp.map_or(0, |(get, set)| {
                let earlier = get();
                set(openmp);
                earlier
            });
            (earlier, self.mkl.map_or(0, |swap| swap(mkl)))
        }
    }
}
