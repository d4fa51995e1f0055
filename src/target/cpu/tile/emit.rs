//! Turns a region's body into a tile program.

use rustc_hash::FxHashMap;

use super::access::{Gather, Place};
use super::chain::Chain;
use super::fold::Fold;
use super::lookup::Lookup;
use super::ops::Map;
use super::softmax::{SHORTEST_ROW, Softmax};
use super::{Action, BLOCK, Instruction, Pass, Program, Tiling, ValueId, Varies};
use crate::ir::{ReduceKind, ScalarOp};
use crate::plan::{Access, Expr, ExprId, Load, Region, Role, Store, Typed};
use crate::target::cpu::binder::Binder;
use crate::target::cpu::memory::{LINE, Scratch};
use crate::target::cpu::nest::{Index, Nest, evaluate};
use crate::tensor::Scalar;
use crate::{DType, Result};

/// An expression's value as it is stored and as it is computed with, which differ for 16-bit floats.
#[derive(Clone, Copy, Default)]
struct Forms {
    stored: Option<ValueId>,
    wide: Option<ValueId>,
}

struct Emitter<'a> {
    region: &'a Region,
    binder: &'a Binder<'a>,
    program: Program,
    product: Option<ExprId>,
    forms: Vec<Forms>,
    pass_start: ValueId,
    constant_bytes: usize,
}

impl Program {
    /// Compiles a body. The caller of [`Program::run`] supplies the expression `product`.
    pub fn new(
        region: &Region,
        product: Option<ExprId>,
        nest: Nest,
        tiling: Tiling,
        binder: &Binder,
    ) -> Result<Self> {
        let program = Self {
            nest,
            tiling,
            instructions: Vec::new(),
            passes: Vec::new(),
            constants: Scratch::default(),
            register_bytes: 0,
        };
        let forms = vec![Forms::default(); region.body.len()];
        let mut emitter =
            Emitter { region, binder, program, product, forms, pass_start: 0, constant_bytes: 0 };
        emitter.emit_passes()?;
        emitter.program.link();
        emitter.program.allocate();
        Ok(emitter.program)
    }

    /// The number of instructions, as a measure of the work for each element.
    pub fn length(&self) -> usize {
        self.instructions.len()
    }

    /// Whether no whole tile of values waits in cache: each is read where it lies, and then written
    /// where it belongs or reduced.
    pub fn is_streamed(&self) -> bool {
        let lies_along_lanes = |place: &Place| place.index.strides[self.tiling.lane_loop] == 1;
        let whole = self.tiling.size;
        let mut all = self.instructions.iter().filter(|it| it.varies.within(whole) == whole);
        all.all(|instruction| match &instruction.action {
            Action::Absorbed | Action::Fold(..) | Action::Store(..) => true,
            Action::Load(Gather { place, guards, lookups, .. }) => {
                lies_along_lanes(place) && guards.is_empty() && lookups.is_empty()
            }
            _ => instruction.destination.as_ref().is_some_and(lies_along_lanes),
        })
    }

    /// Gives each value memory, reusing that of dead ones so that a tile stays in cache.
    fn allocate(&mut self) {
        let mut last_use: Vec<_> = (0..self.instructions.len()).collect();
        for Pass { instructions, repeats, .. } in &self.passes {
            for user in instructions.clone() {
                for operand in self.instructions[user].action.operands() {
                    let is_running = matches!(self.instructions[operand].action, Action::Fold(..));
                    let is_read_again = *repeats && (operand < instructions.start || is_running);
                    last_use[operand] = if is_read_again { instructions.end - 1 } else { user };
                }
            }
        }
        let mut dying = vec![Vec::new(); last_use.len()];
        let mut free: FxHashMap<usize, Vec<usize>> = FxHashMap::default();
        for (value, instruction) in self.instructions.iter_mut().enumerate() {
            if !matches!(
                instruction.action,
                Action::Absorbed | Action::Constant(_) | Action::Product | Action::Store(..)
            ) {
                let size = instruction.varies.within(self.tiling.size);
                let row_bytes = size.lanes.next_multiple_of(BLOCK) * instruction.element_bytes;
                let bytes = size.rows * row_bytes;
                instruction.row = if instruction.varies.by_row { row_bytes as isize } else { 0 };
                instruction.block =
                    if instruction.varies.by_lane { BLOCK * instruction.element_bytes } else { 0 };
                // A running result must survive the instructions before it in its pass.
                let may_reuse = !matches!(instruction.action, Action::Fold(..));
                let reused = free.get_mut(&bytes).filter(|_| may_reuse).and_then(Vec::pop);
                instruction.offset = reused.unwrap_or(self.register_bytes);
                self.register_bytes +=
                    if reused.is_some() { 0 } else { bytes.next_multiple_of(LINE) };
                dying[last_use[value]].push((bytes, instruction.offset));
            }
            for (bytes, offset) in dying[value].drain(..) {
                free.entry(bytes).or_default().push(offset);
            }
        }
    }
}

impl Action {
    pub(super) fn operands(&self) -> Vec<ValueId> {
        match self {
            Self::Absorbed | Self::Constant(_) | Self::Product | Self::Index(_) => Vec::new(),
            Self::Load(gather) => gather.lookups.iter().map(|lookup| lookup.indices).collect(),
            Self::Map(_, operands) => operands.to_vec(),
            Self::Chain(chain) | Self::Rounding(_, chain) => chain
                .links
                .iter()
                .flat_map(|(_, operands)| *operands)
                .chain([chain.first])
                .collect(),
            Self::Activation(_, operand)
            | Self::Fold(_, operand)
            | Self::Softmax(_, operand)
            | Self::Store(_, operand) => {
                vec![*operand]
            }
        }
    }
}

impl Emitter<'_> {
    /// Alternates between what is known once for the reduced loops and a sweep over those loops,
    /// which feeds the next reductions. If one tile spans them, nothing is computed twice.
    fn emit_passes(&mut self) -> Result<()> {
        let Program { nest, tiling, .. } = &self.program;
        let is_empty = nest.extent(Role::Reduced) == 0;
        let repeats =
            nest.loops_of(Role::Reduced).any(|at| nest.loops[at].extent > tiling.step(at));
        let reduced = self.region.loops_of(Role::Reduced);
        let (body, sweeps) = (&self.region.body, self.region.varies_along(reduced.clone()));
        let moves = |store: &Store| reduced.clone().any(|at| store.access.at.depends_on(at));
        let stores: Vec<_> =
            self.region.stores.iter().filter(|store| !(is_empty && moves(store))).collect();

        let is_reduction = |id: ExprId| matches!(body[id].expr, Expr::Reduce(..));
        let given = |id: ExprId| Some(id) == self.product || (is_empty && is_reduction(id));
        let operands: Vec<_> = (0..body.len())
            .map(|id| match self.softmax(id) {
                _ if given(id) => Vec::new(),
                Some((_, x)) => vec![x],
                None => body[id].expr.operands(),
            })
            .collect();
        let folds: Vec<_> = (0..body.len()).map(|id| is_reduction(id) && !given(id)).collect();
        // How many sweeps come before each value is known.
        let mut depths: Vec<usize> = Vec::new();
        for id in 0..body.len() {
            let deepest = operands[id].iter().map(|&operand| depths[operand]).max().unwrap_or(0);
            depths.push(deepest + usize::from(folds[id]));
        }
        let ancestors = |roots: &mut dyn Iterator<Item = ExprId>,
                         through: &dyn Fn(ExprId) -> bool| {
            let mut needed = vec![false; body.len()];
            roots.for_each(|root| needed[root] = true);
            for id in (0..body.len()).rev() {
                if needed[id] && through(id) {
                    operands[id].iter().for_each(|&operand| needed[operand] = true);
                }
            }
            (0..body.len()).filter(|&id| needed[id]).collect::<Vec<_>>()
        };
        let live = ancestors(&mut stores.iter().map(|store| store.value), &|_| true);

        for depth in 0..=live.iter().map(|&id| depths[id]).max().unwrap_or(0) {
            let (swept, once): (Vec<&Store>, _) = stores
                .iter()
                .filter(|store| depths[store.value] == depth)
                .partition(|store| moves(store) || sweeps[store.value]);
            let steady = live.iter().copied().filter(|&id| depths[id] == depth && !sweeps[id]);
            self.emit_pass(steady, &once, false)?;

            let next = live.iter().copied().filter(|&id| folds[id] && depths[id] == depth + 1);
            let mut roots = next.chain(swept.iter().map(|store| store.value));
            let needed = ancestors(&mut roots, &|id| sweeps[id] || depths[id] > depth);
            self.emit_pass(needed.into_iter(), &swept, repeats)?;
            for id in (0..body.len()).filter(|&id| repeats && sweeps[id]) {
                self.forms[id] = Forms::default();
            }
        }
        Ok(())
    }

    /// The softmax that an expression is, with its operand, if each row of a tile is a whole one.
    fn softmax(&self, id: ExprId) -> Option<(Softmax, ExprId)> {
        let Program { nest, tiling, .. } = &self.program;
        let holds_rows = nest.loops[tiling.lane_loop].role == Role::Reduced
            && tiling.size.lanes == nest.extent(Role::Reduced)
            && tiling.size.lanes >= SHORTEST_ROW;
        let is_swept = |x: ExprId| self.region.varies_along(self.region.loops_of(Role::Reduced))[x];
        holds_rows.then(|| Softmax::of(self.region, id))?.filter(|&(_, x)| is_swept(x))
    }

    fn emit_pass(
        &mut self,
        exprs: impl Iterator<Item = ExprId>,
        stores: &[&Store],
        repeats: bool,
    ) -> Result<()> {
        self.pass_start = self.program.instructions.len();
        for id in exprs {
            if self.forms[id].stored.or(self.forms[id].wide).is_none() {
                self.forms[id] = self.emit_expr(id)?;
            }
        }
        for store in stores {
            self.emit_store(store)?;
        }
        let instructions = self.pass_start..self.program.instructions.len();
        if !instructions.is_empty() {
            self.program.passes.push(Pass { instructions, live: Vec::new(), repeats });
        }
        Ok(())
    }

    fn emit_expr(&mut self, id: ExprId) -> Result<Forms> {
        let Typed { expr, dtype } = &self.region.body[id];
        let wide = |value| Forms { stored: None, wide: Some(value) };
        let stored = |value| Forms { stored: Some(value), wide: None };
        if Some(id) == self.product {
            let varies = Varies { by_row: true, by_lane: true };
            return Ok(wide(self.push(Action::Product, varies, dtype.arithmetic().size())));
        }
        if let Some((softmax, x)) = self.softmax(id) {
            let mut x = self.wide(x);
            let varies = Varies { by_lane: true, ..self.varies_with(&[x]) };
            // A symbolic stride may have come to zero.
            if varies != self.varies_with(&[x]) {
                x = self.push(
                    Action::Chain(Chain { first: x, ..Chain::COPY }),
                    varies,
                    dtype.size(),
                );
            }
            return Ok(wide(self.push(Action::Softmax(softmax, x), varies, dtype.size())));
        }
        Ok(match expr {
            Expr::Constant(value) => wide(self.constant(value.cast(dtype.arithmetic()))),
            Expr::Index(affine) => {
                let index = self.program.nest.index(affine, self.binder.sizes)?;
                let varies = self.varies(&index);
                wide(self.push(Action::Index(index), varies, 8))
            }
            Expr::Load(load) => stored(self.load(id, load, *dtype)?),
            Expr::Apply(ScalarOp::Bitcast(_), operands) => stored(self.stored(operands[0])),
            Expr::Apply(ScalarOp::Cast(to), operands) => {
                let from = self.region.body[operands[0]].dtype.arithmetic();
                let value = self.wide(operands[0]);
                stored(self.cast(value, from, *to))
            }
            Expr::Apply(op, operands) => {
                let last = self.region.body[operands[operands.len() - 1]].dtype.arithmetic();
                let values: Vec<_> = operands.iter().map(|&operand| self.wide(operand)).collect();
                wide(self.map(*op, last, &values))
            }
            Expr::Reduce(kind, _) if self.program.nest.extent(Role::Reduced) == 0 => {
                wide(self.constant(kind.identity(dtype.arithmetic())))
            }
            Expr::Reduce(kind, operand) => wide(self.fold(*kind, *operand)),
            Expr::Moved(..) => unreachable!("this target grows no caches"),
            Expr::Product => unreachable!("a contraction supplies its product"),
        })
    }

    fn fold(&mut self, kind: ReduceKind, operand: ExprId) -> ValueId {
        let dtype = self.region.body[operand].dtype.arithmetic();
        let accumulator = Fold::accumulator(dtype);
        let Program { nest, tiling, .. } = &self.program;
        let is_kept = |position: usize| nest.loops[position].role != Role::Reduced;
        let kept = Varies { by_row: is_kept(tiling.row_loop), by_lane: is_kept(tiling.lane_loop) };
        let value = self.wide(operand);
        let value = self.cast(value, dtype, accumulator);
        let action = Action::Fold(Fold::new(kind, accumulator, kept), value);
        let result = self.push(action, kept, accumulator.size());
        self.cast(result, accumulator, dtype)
    }

    fn load(&mut self, id: ExprId, load: &Load, dtype: DType) -> Result<ValueId> {
        let sizes = self.binder.sizes;
        let place = self.place(&load.access, dtype)?;
        let guards = self.program.nest.guards(load, sizes)?;
        let mut varies = guards
            .iter()
            .fold(self.varies(&place.index), |varies, guard| varies.or(self.varies(&guard.index)));
        let earlier: usize =
            self.region.body[..id].iter().map(|typed| lookups_in(typed).len()).sum();
        let mut lookups = Vec::new();
        for (number, lookup) in (earlier..).zip(&load.lookups) {
            let (indices, dtype) = (self.wide(lookup.index), self.region.body[lookup.index].dtype);
            let is_wide = dtype != DType::I32;
            let indices = if is_wide { self.cast(indices, dtype, DType::I64) } else { indices };
            varies = varies.or(self.program.instructions[indices].varies);
            let (bound, stride) =
                (evaluate(&lookup.bound, sizes)?, evaluate(&lookup.stride, sizes)?);
            lookups.push(Lookup { indices, is_wide, bound, stride, number });
        }
        let buffer_elements = self.binder.elements[load.access.buffer];
        let gather =
            Gather { place, buffer_elements, guards, fill: load.fill.cast(dtype), lookups };
        Ok(self.push(Action::Load(gather), varies, dtype.size()))
    }

    fn emit_store(&mut self, store: &Store) -> Result<()> {
        let place = self.place(&store.access, self.region.body[store.value].dtype)?;
        let (value, varies) = (self.stored(store.value), self.varies(&place.index));
        let source = &mut self.program.instructions[value];
        if matches!(source.action, Action::Map(..) | Action::Load(_) | Action::Softmax(..))
            && value >= self.pass_start
            && source.varies == varies
        {
            source.destination.get_or_insert_with(|| place.clone());
        }
        self.push(Action::Store(place, value), varies, 0);
        Ok(())
    }

    fn place(&self, access: &Access, dtype: DType) -> Result<Place> {
        let index = self.program.nest.index(&access.at, self.binder.sizes)?;
        Ok(Place { buffer: access.buffer, index, element_bytes: dtype.size() })
    }

    fn wide(&mut self, id: ExprId) -> ValueId {
        let (dtype, Forms { stored, wide }) = (self.region.body[id].dtype, self.forms[id]);
        let value = wide.or_else(|| Some(self.cast(stored?, dtype, dtype.arithmetic())));
        *self.forms[id].wide.insert(value.expect("operands come first"))
    }

    fn stored(&mut self, id: ExprId) -> ValueId {
        let (dtype, Forms { stored, wide }) = (self.region.body[id].dtype, self.forms[id]);
        let value = stored.or_else(|| Some(self.cast(wide?, dtype.arithmetic(), dtype)));
        *self.forms[id].stored.insert(value.expect("operands come first"))
    }

    fn cast(&mut self, value: ValueId, from: DType, to: DType) -> ValueId {
        if from == to { value } else { self.map(ScalarOp::Cast(to), from, &[value]) }
    }

    fn map(&mut self, op: ScalarOp, dtype: DType, operands: &[ValueId]) -> ValueId {
        let operands = [0, 1, 2].map(|at| operands[at.min(operands.len() - 1)]);
        let action = Action::Map(Map::new(op, dtype), operands);
        self.push(action, self.varies_with(&operands), op.result(dtype).size())
    }

    fn varies_with(&self, values: &[ValueId]) -> Varies {
        values
            .iter()
            .fold(Varies::default(), |varies, &id| varies.or(self.program.instructions[id].varies))
    }

    fn constant(&mut self, value: Scalar) -> ValueId {
        let (at, block) = (self.constant_bytes, value.bytes().repeat(BLOCK));
        self.constant_bytes += block.len().next_multiple_of(LINE);
        let constants = self.program.constants.reserve::<u8>(self.constant_bytes);
        // SAFETY: the room was just reserved.
        unsafe { constants.add(at).copy_from_nonoverlapping(block.as_ptr(), block.len()) };
        self.push(Action::Constant(at), Varies::default(), value.dtype().size())
    }

    fn varies(&self, index: &Index) -> Varies {
        let Tiling { row_loop, lane_loop, .. } = self.program.tiling;
        Varies { by_row: index.strides[row_loop] != 0, by_lane: index.strides[lane_loop] != 0 }
    }

    fn push(&mut self, action: Action, varies: Varies, element_bytes: usize) -> ValueId {
        self.program.instructions.push(Instruction {
            action,
            varies,
            element_bytes,
            destination: None,
            is_only_stored: false,
            offset: 0,
            row: 0,
            block: 0,
        });
        self.program.instructions.len() - 1
    }
}

pub fn lookups_in(typed: &Typed) -> &[crate::plan::Lookup] {
    match &typed.expr {
        Expr::Load(load) => &load.lookups,
        _ => &[],
    }
}
