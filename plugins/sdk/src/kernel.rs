//! Kernels, and the C callbacks that reach them.

use std::any::Any;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

use opweave_abi as abi;

use crate::boundary::Host;
use crate::call::Rights;
use crate::{Call, Node, Result, older_host};

/// Where a kernel runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(i32)]
pub enum Device {
    /// On the host.
    Cpu = abi::DEVICE_CPU,
    /// On a CUDA device.
    Cuda = abi::DEVICE_CUDA,
}

/// Runs one node. Concurrent calls and all clones of a predictor share it.
/// Functions and closures that take a `&Call` are kernels.
pub trait Kernel: Send + Sync + 'static {
    /// Sets the outputs.
    fn run(&self, call: &Call<'_>) -> Result<()>;
}

impl<F: Fn(&Call<'_>) -> Result<()> + Send + Sync + 'static> Kernel for F {
    #[inline]
    fn run(&self, call: &Call<'_>) -> Result<()> {
        self(call)
    }
}

/// Which calls share a mutable state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u32)]
pub enum Sharing {
    /// There is one state for each concurrent call, such as a connection, so that calls overlap.
    Pooled = abi::STATE_POOLED,
    /// There is one state for each clone of a predictor, and its calls come in push order.
    Ordered = abi::STATE_ORDERED,
}

/// Runs one node, with mutable state. After a panic the state is made anew.
pub trait StatefulKernel: Send + Sync + 'static {
    /// What a call may change.
    type State: Send + 'static;
    /// Which calls share a state.
    const SHARING: Sharing;

    /// Makes a state, just before the first call that needs it.
    fn new_state(&self) -> Result<Self::State>;

    /// Sets the outputs.
    fn run(&self, state: &mut Self::State, call: &Call<'_>) -> Result<()>;
}

/// A [`Kernel`] with the empty state, which the host never has to make.
pub(crate) struct Stateless<K>(pub(crate) K);

impl<K: Kernel> StatefulKernel for Stateless<K> {
    type State = ();
    const SHARING: Sharing = Sharing::Pooled;

    fn new_state(&self) -> Result<()> {
        Ok(())
    }

    #[inline]
    fn run(&self, (): &mut (), call: &Call<'_>) -> Result<()> {
        self.0.run(call)
    }
}

/// What every callback of one kernel needs besides the author's code.
pub(crate) struct Binding {
    pub(crate) host: Host,
    pub(crate) attr_names: Arc<[String]>,
    pub(crate) rights: Rights,
}

/// The context of a callback, which must outlive the plugin's instance.
pub(crate) type Context = Arc<dyn Any + Send + Sync>;

/// A kernel's constructor, not yet bound to a host.
pub(crate) struct Factory {
    pub(crate) device: Device,
    pub(crate) bind: Box<dyn FnOnce(Binding) -> (abi::Kernel, Context) + Send + Sync>,
}

impl Factory {
    pub(crate) fn new<K, F>(device: Device, state: u32, constructor: F) -> Self
    where
        K: StatefulKernel,
        F: Fn(&Node<'_>) -> Result<K> + Send + Sync + 'static,
    {
        let bind = Box::new(move |binding| {
            let constructor: Constructor<K> = Box::new(constructor);
            let context = Arc::new(Bound { binding, constructor });
            let kernel = abi::Kernel {
                size: size_of::<abi::Kernel>() as u64,
                device: device as i32,
                state,
                context: Arc::as_ptr(&context).cast_mut().cast(),
                create: Some(Bound::<K>::create),
                destroy: Some(Bound::<K>::destroy),
                state_new: Some(Bound::<K>::state_new),
                state_free: Some(Bound::<K>::state_free),
                run: Some(Bound::<K>::run),
            };
            (kernel, context as Context)
        });
        Self { device, bind }
    }
}

type Constructor<K> = Box<dyn Fn(&Node<'_>) -> Result<K> + Send + Sync>;

/// The context of one kernel. By the ABI, the host passes each callback this context, an instance
/// from `create` that is not yet destroyed, and a state from `state_new` that no other call uses.
struct Bound<K> {
    binding: Binding,
    constructor: Constructor<K>,
}

impl<K: StatefulKernel> Bound<K> {
    unsafe extern "C" fn create(
        context: *mut c_void,
        raw: *mut abi::Node,
        args: *const abi::NodeArgs,
        instance: *mut *mut c_void,
    ) -> *mut abi::Status {
        // SAFETY: see `Bound`; the other pointers are valid for this callback.
        let (this, args, instance) =
            unsafe { (&*context.cast::<Self>(), &older_host::node_args(args), &mut *instance) };
        let Binding { host, attr_names, .. } = &this.binding;
        host.guard(|| {
            let kernel = (this.constructor)(&Node { host: *host, raw, args, attr_names })?;
            *instance = Box::into_raw(Box::new(kernel)).cast();
            Ok(())
        })
    }

    unsafe extern "C" fn destroy(context: *mut c_void, instance: *mut c_void) -> *mut abi::Status {
        // SAFETY: see `Bound`; this is the instance's last use.
        unsafe { Self::free::<K>(context, instance) }
    }

    unsafe extern "C" fn state_new(
        context: *mut c_void,
        instance: *mut c_void,
        state: *mut *mut c_void,
    ) -> *mut abi::Status {
        // SAFETY: see `Bound`; `state` is valid for this callback.
        let (this, kernel, state) =
            unsafe { (&*context.cast::<Self>(), &*instance.cast::<K>(), &mut *state) };
        this.binding.host.guard(|| {
            *state = Box::into_raw(Box::new(kernel.new_state()?)).cast();
            Ok(())
        })
    }

    unsafe extern "C" fn state_free(
        context: *mut c_void,
        _instance: *mut c_void,
        state: *mut c_void,
    ) -> *mut abi::Status {
        // SAFETY: see `Bound`; this is the state's last use.
        unsafe { Self::free::<K::State>(context, state) }
    }

    unsafe extern "C" fn run(
        context: *mut c_void,
        raw: *mut abi::Call,
        args: *const abi::RunArgs,
    ) -> *mut abi::Status {
        // SAFETY: see `Bound`. The state is null only for `Stateless`, whose state has no size.
        let (host, kernel, state, call) = unsafe {
            let (Binding { host, rights, .. }, args) = (&(*context.cast::<Self>()).binding, &*args);
            let state = NonNull::new(args.state.cast()).unwrap_or(NonNull::dangling()).as_mut();
            (*host, &*args.instance.cast::<K>(), state, Call::new(*host, raw, args, *rights))
        };
        host.guard(|| kernel.run(state, &call))
    }

    /// # Safety
    /// `context` is a `Self`, and `boxed` a `Box<T>` that is not used again.
    unsafe fn free<T>(context: *mut c_void, boxed: *mut c_void) -> *mut abi::Status {
        // SAFETY: the caller's promise.
        let (host, boxed) =
            unsafe { ((*context.cast::<Self>()).binding.host, Box::from_raw(boxed.cast::<T>())) };
        host.guard(|| {
            drop(boxed);
            Ok(())
        })
    }
}
