//! How each kernel reaches the tensors of a GEMM's epilogue.

use undivided_core::matmul::{self, Captured};
use undivided_ptx::Float;
use undivided_ptx::hopper::WARPGROUP_ROWS;

use super::operand;
use crate::kernels::matmul::epilogue::{Access, Capture, Epilogue, EpilogueArguments, Source};
use crate::plan::tensor::{ALIGNMENT, Tensor, float};

/// What the choice of a kernel needs to know of a (batch, batch, rows, columns).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Traits {
    pub element: Float,
    /// Whether it changes from row to row, and from column to column.
    pub varies: [bool; 2],
    pub has_adjacent_columns: bool,
    /// The longest aligned runs of adjacent elements that its rows consist of, up to 8.
    pub run: usize,
    pub takes_tma: bool,
}

impl Traits {
    pub fn of(tensor: &Tensor) -> Self {
        let bytes = tensor.dtype.bytes();
        let is_run =
            |&run: &usize| tensor.shape[3].is_multiple_of(run) && tensor.has_aligned_rows(ALIGNMENT.min(run * bytes));
        Self {
            element: float(tensor.dtype),
            varies: [2, 3].map(|axis| tensor.strides[axis] != 0),
            has_adjacent_columns: tensor.strides[3] == bytes as i64,
            run: [8, 4, 2].into_iter().find(is_run).unwrap_or(1),
            takes_tma: tensor.is_tma_compatible(),
        }
    }

    pub fn is_matrix(&self) -> bool {
        self.varies == [true; 2]
    }
}

/// The tensors of an epilogue, or their [`Traits`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tensors<T> {
    pub captured: matmul::Epilogue<T>,
    pub out: T,
    pub second: Option<T>,
}

impl<T> Tensors<T> {
    pub fn map<U>(&self, change: impl Fn(&T) -> U) -> Tensors<U> {
        let captured = self.captured.map(|_, it| change(it));
        Tensors { captured, out: change(&self.out), second: self.second.as_ref().map(change) }
    }

    pub fn results(&self) -> impl Iterator<Item = &T> {
        [&self.out].into_iter().chain(&self.second)
    }
}

impl Tensors<Traits> {
    fn epilogue(&self, access: impl Fn(&Traits) -> Access) -> Epilogue {
        let formula = self.captured.map(|_, it| Capture { element: it.element, access: access(it) });
        Epilogue { formula, second: self.second.map(|second| second.element) }
    }

    /// For a GEMM kernel. With `tma`, that stores the results and can also load matrices of their type.
    pub fn in_gemm(&self, tma: bool) -> Epilogue {
        self.epilogue(|it| match it.varies {
            [_, false] => Access::ByRow,
            [false, _] => Access::ByColumn,
            _ if tma && it.takes_tma && it.element == self.out.element => Access::Tma,
            _ if it.run >= 2 => Access::Aligned,
            _ => Access::Elements,
        })
    }

    /// For the split-K reduction, whose threads have `width` columns.
    pub fn in_reduction(&self, width: usize) -> Epilogue {
        self.epilogue(|it| match it.varies {
            [_, false] => Access::ByRow,
            _ if it.run >= width => Access::Aligned,
            _ => Access::Elements,
        })
    }
}

impl Tensors<Tensor> {
    pub fn transposed(&self) -> Self {
        self.map(|tensor| tensor.permuted([0, 1, 3, 2]))
    }

    /// For a kernel with this `epilogue`, which stores by `tma` or not, and whose rows may be in groups.
    pub fn arguments(&self, epilogue: Epilogue, tma: bool, groups_rows: bool) -> EpilogueArguments {
        let source = |tensor: &Tensor, tma: bool, is_ragged: bool| match tma {
            true => Source::Map(operand::map_ending(tensor, WARPGROUP_ROWS, is_ragged)),
            false => Source::Tensor(tensor.arguments()),
        };
        let captured = self.captured.map(|which, tensor| {
            source(tensor, epilogue.formula[which].is_some_and(|capture| capture.access == Access::Tma), false)
        });
        let further = [self.second, self.captured[Captured::Gate].filter(|_| epilogue.further()[1].is_some())];
        let further = further.map(|result| result.map(|result| source(&result, tma, groups_rows)));
        EpilogueArguments { captured, further }
    }
}
