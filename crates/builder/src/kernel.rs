//! Kernels, and the cache that builds each once.

use std::any::{Any, TypeId};
use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::Hash;
use std::marker::PhantomData;

use undivided_ptx::{Parameter, SharedMemory, Target, launch};

/// The PTX of a kernel whose arguments are `A`, a struct from [`parameters!`](crate::ptx::parameters).
pub struct Kernel<A> {
    pub(crate) built: launch::Kernel,
    pub(crate) target: Target,
    arguments: PhantomData<fn(A)>,
}

impl<A: Parameter> Kernel<A> {
    /// Runs `body`, which emits what each of a block's `threads` does.
    ///
    /// # Panics
    /// If `name` is no identifier, or the kernel breaks a rule of the hardware.
    pub fn new(name: &str, target: Target, threads: usize, body: impl FnOnce(&A::InKernel, &mut SharedMemory)) -> Self {
        let is_identifier = name.starts_with(|first: char| first.is_ascii_alphabetic())
            && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
        assert!(is_identifier, "expected a kernel's name of a letter and then letters, digits or _, got {name:?}");
        assert!((1..=1024).contains(&threads), "expected 1 to 1024 threads in a block of {name}, got {threads}");
        Self { built: undivided_ptx::build::<A>(name, target, threads, body), target, arguments: PhantomData }
    }

    /// The module's text, whose lines the simulator's reports count.
    pub fn ptx(&self) -> &str {
        &self.built.text
    }
}

/// By the address of the function that builds a kernel, and its configuration.
type Kernels<C> = HashMap<(usize, C), (launch::Kernel, Target)>;

thread_local! {
    /// The [`Kernels`] of each type of configuration.
    static BUILT: RefCell<HashMap<TypeId, Box<dyn Any>>> = RefCell::default();
}

pub(crate) fn built_once<C: Clone + Eq + Hash + 'static, A>(
    build: fn(C) -> Kernel<A>,
    config: C,
) -> (launch::Kernel, Target) {
    BUILT.with_borrow_mut(|built| {
        let kernels = built.entry(TypeId::of::<C>()).or_insert_with(|| Box::new(Kernels::<C>::new()));
        let kernels: &mut Kernels<C> = kernels.downcast_mut().expect("it is filed under its type");
        let entry = kernels.entry((build as usize, config.clone())).or_insert_with(|| {
            let kernel = build(config);
            (kernel.built, kernel.target)
        });
        entry.clone()
    })
}
