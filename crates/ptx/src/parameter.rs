//! Kernel parameters, declared once for the planner that gives them and the kernel that reads them.

use crate::hopper::TmaDescriptor;
use crate::launch::{Address, Argument, TensorMap};
use crate::module::declare_parameter;
use crate::value::Scalar;
use crate::{I64, Pointer, Register, Value};

/// A value that the host passes to a kernel. [`parameters!`](crate::parameters) makes structs of them.
pub trait Parameter {
    /// What the kernel sees.
    type InKernel;
    /// How many arguments it is made of.
    const ARGUMENTS: usize;

    fn declare(name: &str) -> Self::InKernel;

    fn push(&self, arguments: &mut Vec<Argument>);

    /// The arguments of a launch, in the order of their declaration.
    fn to_arguments(&self) -> Vec<Argument> {
        let mut arguments = Vec::with_capacity(Self::ARGUMENTS);
        self.push(&mut arguments);
        arguments
    }
}

fn scalar<T: Scalar>(name: &str) -> Value<T> {
    declare_parameter(format!(".param .{} {name}", T::TYPE));
    Value::compute(format_args!("ld.param.{}", T::TYPE), format_args!("[{name}]"))
}

fn tensor_map(name: &str) -> TmaDescriptor {
    declare_parameter(format!(".param .align 64 .b8 {name}[128]"));
    TmaDescriptor(I64::compute("cvta.param.u64", I64::compute("mov.u64", name)))
}

macro_rules! leaves {
    ($($host:ty => $kernel:ty, $argument:ident, $declare:expr;)*) => {$(
        impl Parameter for $host {
            type InKernel = $kernel;
            const ARGUMENTS: usize = 1;
            fn declare(name: &str) -> $kernel {
                $declare(name)
            }
            #[inline]
            fn push(&self, arguments: &mut Vec<Argument>) {
                arguments.push(Argument::$argument((*self).into()));
            }
        }
    )*};
}
leaves! {
    i32 => Value<i32>, I32, scalar;
    i64 => Value<i64>, I64, scalar;
    f32 => Value<f32>, F32, scalar;
    Address => Pointer, Pointer, |name| Pointer(scalar(name));
    TensorMap => TmaDescriptor, TensorMap, tensor_map;
}

impl<P: Parameter, const COUNT: usize> Parameter for [P; COUNT] {
    type InKernel = [P::InKernel; COUNT];
    const ARGUMENTS: usize = COUNT * P::ARGUMENTS;

    fn declare(name: &str) -> Self::InKernel {
        std::array::from_fn(|index| P::declare(&format!("{name}_{index}")))
    }

    fn push(&self, arguments: &mut Vec<Argument>) {
        self.iter().for_each(|parameter| parameter.push(arguments));
    }
}

/// `struct Host => Kernel { field: type, … }` defines the struct that a planner fills, and its twin of registers.
#[macro_export]
macro_rules! parameters {
    ($(#[$meta:meta])* $visibility:vis struct $host:ident => $kernel:ident {
        $($(#[$field_meta:meta])* $field:ident: $type:ty),* $(,)?
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug)]
        $visibility struct $host {
            $($(#[$field_meta])* pub $field: $type),*
        }

        #[doc = concat!("[`", stringify!($host), "`] as the kernel sees it.")]
        #[derive(Clone, Copy)]
        $visibility struct $kernel {
            $(pub $field: <$type as $crate::Parameter>::InKernel),*
        }

        impl $crate::Parameter for $host {
            type InKernel = $kernel;
            const ARGUMENTS: usize = 0 $(+ <$type as $crate::Parameter>::ARGUMENTS)*;

            fn declare(name: &str) -> $kernel {
                $kernel { $($field: <$type as $crate::Parameter>::declare(&format!("{name}_{}", stringify!($field)))),* }
            }

            fn push(&self, arguments: &mut Vec<$crate::launch::Argument>) {
                $($crate::Parameter::push(&self.$field, arguments);)*
            }
        }
    };
}
