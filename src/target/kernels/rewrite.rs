//! Equal regions that load less, or in wider pieces.

use rustc_hash::FxHashMap;

use super::{Lanes, Machine, Problem, Solution};
use crate::Result;
use crate::ir::Dim;
use crate::plan::{Access, Affine, Expr, ExprId, Load, Loop, Region, Role, Store, Typed};

/// The most points that a thread takes of a row loop, or of a window's side.
const MOST_COPIES: i64 = 8;
/// Jamming a longer body would only cost compile time.
pub const LONGEST_JAMMED_BODY: usize = 96;

/// A dense copy of a weight, in which one loop is contiguous.
pub struct Repacking {
    load: ExprId,
    packed: Affine,
    elements: Dim,
}

/// The region with its weights repacked to suit the lanes. Without a solution to make the copies,
/// it is good only for estimates.
pub fn repacked<D: Machine>(
    problem: &Problem<D>,
    region: &Region,
    lanes: Lanes,
    mut solution: Option<&mut Solution<D>>,
) -> Result<Region> {
    let mut region = region.clone();
    if let Some(inner) = lanes.position.filter(|_| lanes.count > 1) {
        for repacking in repackings(problem, &region, inner) {
            repacking.apply(&mut region, solution.as_deref_mut())?;
        }
    }
    Ok(region)
}

/// Those that would let the loads of weights take several points of loop `inner` at once.
pub fn repackings(
    problem: &Problem<impl Machine>,
    region: &Region,
    inner: usize,
) -> Vec<Repacking> {
    let repacking = |id: ExprId, load: &Load| {
        let buffer = &problem.buffers[load.access.buffer];
        let is_scattered = ![Dim::ZERO, Dim::ONE].contains(&load.access.at.strides[inner]);
        if !(buffer.is_constant
            && is_scattered
            && load.guards.is_empty()
            && load.lookups.is_empty())
        {
            return None;
        }
        let (mut packed, mut elements) = (Affine::constant(0, region.loops.len()), Dim::ONE);
        let others = (0..region.loops.len())
            .rev()
            .filter(|&at| at != inner && load.access.at.depends_on(at));
        for position in std::iter::once(inner).chain(others) {
            packed.strides[position] = elements.clone();
            elements = elements * &region.loops[position].extent;
        }
        let is_small = elements.constant()? <= buffer.elements.constant()?;
        is_small.then_some(Repacking { load: id, packed, elements })
    };
    let loads = region.body.iter().enumerate().filter_map(|(id, typed)| match &typed.expr {
        Expr::Load(load) => repacking(id, load),
        _ => None,
    });
    loads.collect()
}

impl Repacking {
    /// Makes the region read the copy. Without a solution to make it, that is good only for estimates.
    pub fn apply<D: Machine>(
        &self,
        region: &mut Region,
        solution: Option<&mut Solution<D>>,
    ) -> Result<()> {
        let original = region.body[self.load].clone();
        let Expr::Load(Load { access, .. }) = &mut region.body[self.load].expr else {
            return Ok(());
        };
        access.at = self.packed.clone();
        let Some(solution) = solution else { return Ok(()) };
        access.buffer = solution.scratch(original.dtype, self.elements.clone());
        let loops = region.loops.iter().enumerate().map(|(position, each)| Loop {
            extent: if self.packed.depends_on(position) { each.extent.clone() } else { Dim::ONE },
            role: Role::Row,
        });
        let stores = vec![Store { access: Access::clone(access), value: 0 }];
        solution.prepare(Region {
            loops: loops.collect(),
            contraction: None,
            body: vec![original],
            stores,
        })
    }
}

/// Gives a thread several neighbouring rows, so that it loads once what they share: the weights of a
/// depthwise convolution, and the overlap of their windows.
#[derive(Clone, Copy)]
pub struct Jam {
    position: usize,
    pub rows: i64,
    /// The reduced loop along which the windows overlap, which is unrolled.
    pub window: Option<usize>,
}

/// The jams along the last of these row loops for which there is something to share.
pub fn jams(region: &Region, rows: &[usize]) -> Vec<Jam> {
    let reduced = region.loops_of(Role::Reduced);
    let repeated: Vec<_> = region
        .loads()
        .map(|load| &load.access.at)
        .filter(|at| reduced.clone().any(|k| at.depends_on(k)))
        .collect();
    let along = |&position: &usize| {
        let overlaps = |&window: &usize| {
            let side = region.loops[window].extent.constant().filter(|&side| side <= MOST_COPIES);
            let step =
                |at: &Affine| at.strides[position].exact_div(&at.strides[window])?.constant();
            side.is_some_and(|side| {
                repeated.iter().filter_map(|at| step(at)).any(|step| (1..side).contains(&step))
            })
        };
        let window = reduced.clone().find(overlaps);
        let shares = window.is_some() || repeated.iter().any(|at| !at.depends_on(position));
        let extent = &region.loops[position].extent;
        let divisors =
            (2..=MOST_COPIES).filter(|&rows| shares && extent.exact_div(&rows.into()).is_some());
        let jams: Vec<_> = divisors.map(|rows| Jam { position, rows, window }).collect();
        (!jams.is_empty()).then_some(jams)
    };
    rows.iter().rev().find_map(along).unwrap_or_default()
}

/// The jams along a loop in which lookups keep their indices, such as the channels of a resampled
/// image. There are none unless the indices change along the last of these row loops.
pub fn lookup_jams(region: &Region, rows: &[usize]) -> Vec<Jam> {
    let changes_along = |position: usize| {
        let varies = region.varies_along(position..position + 1);
        region.loads().flat_map(|load| &load.lookups).any(|lookup| varies[lookup.index])
    };
    if region.body.len() > LONGEST_JAMMED_BODY
        || !rows.last().is_some_and(|&last| changes_along(last))
    {
        return Vec::new();
    }
    let along = |&position: &usize| {
        let divides =
            |rows: &i64| region.loops[position].extent.exact_div(&(*rows).into()).is_some();
        let counts = (2..=MOST_COPIES).rev().filter(divides).take(2);
        let jams: Vec<_> = counts.map(|rows| Jam { position, rows, window: None }).collect();
        (!jams.is_empty() && !changes_along(position)).then_some(jams)
    };
    rows.iter().rev().find_map(along).unwrap_or_default()
}

impl Jam {
    /// The region must have one pass, and no store for each point. Loops keep their positions.
    pub fn apply(self, region: &Region) -> Region {
        let mut jammed = Jammed {
            jam: self,
            original: region,
            body: Vec::new(),
            ids: FxHashMap::default(),
            copies: FxHashMap::default(),
        };
        let mut stores = Vec::new();
        for row in 0..self.rows {
            for Store { access, value } in &region.stores {
                let access = Access { buffer: access.buffer, at: self.shifted(&access.at, row, 0) };
                stores.push(Store { access, value: jammed.copy(*value, row, 0) });
            }
        }
        let mut loops = region.loops.clone();
        loops[self.position].extent = loops[self.position].extent.floor_div(self.rows);
        self.window.iter().for_each(|&window| loops[window].extent = Dim::ONE);
        Region { loops, contraction: None, body: jammed.body, stores }
    }

    fn shifted(self, affine: &Affine, row: i64, tap: i64) -> Affine {
        let Affine { mut offset, mut strides } = affine.clone();
        offset = offset + &strides[self.position] * row;
        strides[self.position] = &strides[self.position] * self.rows;
        if let Some(window) = self.window {
            offset = offset + std::mem::replace(&mut strides[window], Dim::ZERO) * tap;
        }
        Affine { offset, strides }
    }
}

/// A jammed body being built, in which equal expressions are one.
struct Jammed<'a> {
    jam: Jam,
    original: &'a Region,
    body: Vec<Typed>,
    ids: FxHashMap<Typed, ExprId>,
    /// By the original expression, the row and the tap.
    copies: FxHashMap<(ExprId, i64, i64), ExprId>,
}

impl Jammed<'_> {
    fn copy(&mut self, id: ExprId, row: i64, tap: i64) -> ExprId {
        if let Some(&copy) = self.copies.get(&(id, row, tap)) {
            return copy;
        }
        let (jam, Typed { mut expr, dtype }) = (self.jam, self.original.body[id].clone());
        match &mut expr {
            Expr::Constant(_) | Expr::Product => {}
            Expr::Moved(..) => unreachable!("only pointwise regions move their stores"),
            Expr::Index(index) => *index = jam.shifted(index, row, tap),
            Expr::Apply(_, operands) => {
                operands.iter_mut().for_each(|operand| *operand = self.copy(*operand, row, tap))
            }
            Expr::Load(Load { access, guards, lookups, .. }) => {
                access.at = jam.shifted(&access.at, row, tap);
                guards
                    .iter_mut()
                    .for_each(|guard| guard.index = jam.shifted(&guard.index, row, tap));
                lookups
                    .iter_mut()
                    .for_each(|lookup| lookup.index = self.copy(lookup.index, row, tap));
            }
            Expr::Reduce(kind, operand) => {
                let side =
                    jam.window.and_then(|window| self.original.loops[window].extent.constant());
                let first = self.copy(*operand, row, 0);
                *operand = (1..side.unwrap_or(1)).fold(first, |so_far, tap| {
                    let next = self.copy(*operand, row, tap);
                    self.add(Typed {
                        expr: Expr::Apply(kind.combiner(), vec![so_far, next]),
                        dtype,
                    })
                });
            }
        }
        let copy = self.add(Typed { expr, dtype });
        self.copies.insert((id, row, tap), copy);
        copy
    }

    fn add(&mut self, typed: Typed) -> ExprId {
        *self.ids.entry(typed).or_insert_with_key(|typed| {
            self.body.push(typed.clone());
            self.body.len() - 1
        })
    }
}
