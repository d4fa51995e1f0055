//! Decides which instructions share a kernel.
//!
//! A value with one reader stays *pending*, and is computed wherever it is read. Any other becomes a
//! *member* of a group: of one that it is computed from where the loops line up, else of a new one.

use rustc_hash::FxHashMap;

use super::coordinates::Coordinates;
use super::group::{Group, GroupId, Member};
use super::growth::{Growth, growths};
use super::inline::{Extension, Inliner, Obstacle};
use super::{Buffer, BufferId, Expr, ExprId, Home, Plan, Role, Strided, caches, finish};
use crate::DType;
use crate::ir::{Module, NodeId, Op, ScalarOp, Value};
use crate::{Error, Result};

/// The most instructions behind one pending value, which also bounds the recursion over them.
const PENDING_LIMIT: usize = 96;
/// The most expressions in a group that may still take in another value.
const GROUP_LIMIT: usize = 256;

/// What a target can do beyond what all can.
#[derive(Clone, Copy)]
pub struct Abilities<'a> {
    /// Whether it multiplies a transposed left operand of a type as fast as any.
    pub takes_transposed: &'a dyn Fn(DType) -> bool,
    /// Whether its depthwise convolutions are quick on an image that is not channels last.
    pub slides_over_planes: bool,
    /// Whether it takes [`Plan::caches`].
    pub grows_caches: bool,
    /// Whether the left operand of a contraction of bytes may fill with any number.
    pub pads_with_any_byte: bool,
    /// How many rows keep it busy, if each is one block's or thread's work.
    pub busy_rows: i64,
}

impl Abilities<'_> {
    pub const NONE: Self = Self {
        takes_transposed: &|_| false,
        slides_over_planes: false,
        grows_caches: false,
        pads_with_any_byte: false,
        busy_rows: 128,
    };
}

/// Plans a module that has no control flow, no copies between memories, and binds no sizes.
pub fn plan(module: &Module) -> Result<Plan> {
    plan_with(module, Abilities::NONE)
}

pub fn plan_with(module: &Module, abilities: Abilities) -> Result<Plan> {
    let mut planner = Planner::new(module, abilities);
    let caches = if abilities.grows_caches { caches::find(module) } else { Vec::new() };
    let ports = || caches.iter().flat_map(|set| set.ports.iter().map(move |ports| (ports, set)));
    let pasts: FxHashMap<_, _> = ports().map(|(ports, set)| (ports.0, set)).collect();
    let presents: FxHashMap<_, _> = ports().map(|(ports, set)| (ports.1, set)).collect();
    for (position, (value, _, _)) in module.parameters().enumerate() {
        match pasts.get(&position) {
            Some(set) => planner.adopt_cache(value, position, set),
            None => planner.adopt(value, Home::Input(position)),
        }
    }
    let mut outputs = FxHashMap::<NodeId, Vec<_>>::default();
    for (position, &value) in module.outputs().iter().enumerate() {
        outputs.entry(value.node).or_default().push((position, value));
    }
    for (node, _) in module.instructions() {
        let own = outputs.get(&node).map_or(&[][..], Vec::as_slice);
        if let [(position, value)] = *own
            && let Some(set) = presents.get(&position)
        {
            planner.write_cache(value, position, set);
            continue;
        }
        planner.visit(node)?;
        own.iter().for_each(|&(position, value)| planner.write_output(value, position));
    }
    let mut plan = Plan { caches, ..finish::finish(planner.buffers, planner.groups) };
    caches::copy_first(&mut plan);
    Ok(plan)
}

#[derive(Clone, Default)]
pub struct State {
    /// The group that computes the value, and its position among that group's members.
    pub member: Option<(GroupId, usize)>,
    pub stored: Option<Strided>,
    /// How many instructions or outputs read it, directly or through views.
    readers: usize,
    /// Whether a reader sees it through a broadcast, and so would compute elements again.
    stretched: bool,
    /// How many products and convolutions there are from its last reader on.
    products_after_use: Option<usize>,
    /// Whether another comes between it and that reader.
    outlives_product: bool,
    cost: Cost,
}

/// What computing a pending value takes.
#[derive(Clone, Copy, Default)]
struct Cost {
    instructions: usize,
    operations: usize,
    loads: usize,
    /// The loads that are not broadcast.
    whole_loads: usize,
    slow: bool,
}

pub struct Planner<'a> {
    pub module: &'a Module,
    pub abilities: Abilities<'a>,
    pub buffers: Vec<Buffer>,
    /// The groups that write each buffer.
    pub writers: Vec<Vec<GroupId>>,
    pub groups: Vec<Group>,
    /// Values stored a second time, with their axes in this order, for a reader that needs it.
    pub copies: FxHashMap<(Value, Vec<usize>), Strided>,
    pub growths: FxHashMap<NodeId, Growth>,
    /// The place of each host of growths, and how many of its parts are written.
    pub hosts: FxHashMap<NodeId, (Strided, usize)>,
    /// For each value and axes that a group of its own reduces, that group and where the value lies in it.
    swept: FxHashMap<(Value, &'a [usize]), (GroupId, usize)>,
    states: Vec<Vec<State>>,
}

impl<'a> Planner<'a> {
    fn new(module: &'a Module, abilities: Abilities<'a>) -> Self {
        let states = module
            .instructions()
            .map(|(_, instruction)| vec![State::default(); instruction.types.len()])
            .collect();
        let mut planner = Self {
            module,
            abilities,
            buffers: Vec::new(),
            writers: Vec::new(),
            groups: Vec::new(),
            copies: FxHashMap::default(),
            growths: growths(module),
            hosts: FxHashMap::default(),
            swept: FxHashMap::default(),
            states,
        };
        module.outputs().iter().for_each(|&output| planner.state_mut(output).readers += 1);
        let mut products = 0;
        for (node, instruction) in module.instructions().rev() {
            let used = planner.states[node.index()].first().and_then(|own| own.products_after_use);
            let used = used.unwrap_or(products);
            for own in &mut planner.states[node.index()] {
                own.outlives_product = used < products;
            }
            products += usize::from(matches!(instruction.op, Op::Dot | Op::Convolution { .. }));
            let (readers, stretched) = match planner.states[node.index()].first() {
                Some(own) if instruction.op.is_view() => {
                    (own.readers, own.stretched || matches!(instruction.op, Op::Broadcast(_)))
                }
                Some(own) if own.readers == 0 && instruction.types.len() == 1 => (0, false),
                _ => (1, false),
            };
            for &input in &instruction.inputs {
                let state = planner.state_mut(input);
                state.readers = state.readers.saturating_add(readers);
                state.stretched |= stretched;
                state.products_after_use.get_or_insert(products);
            }
        }
        planner
    }

    pub fn state(&self, value: Value) -> &State {
        &self.states[value.node.index()][value.result]
    }

    pub fn state_mut(&mut self, value: Value) -> &mut State {
        &mut self.states[value.node.index()][value.result]
    }

    pub fn is_pending(&self, value: Value) -> bool {
        self.state(value).member.is_none() && self.state(value).stored.is_none()
    }

    /// The inputs of a pending value whose coordinates determine its own.
    pub fn aligned_inputs(&self, value: Value) -> &'a [Value] {
        let instruction = &self.module[value.node];
        let aligned = matches!(
            instruction.op,
            Op::Pointwise(_) | Op::Permute(_) | Op::Reshape(_) | Op::Broadcast(_)
        );
        if aligned && self.is_pending(value) && instruction.types[0].elements() != 0 {
            &instruction.inputs
        } else {
            &[]
        }
    }

    fn visit(&mut self, node: NodeId) -> Result<()> {
        let (instruction, value) = (&self.module[node], Value::from(node));
        if self.states[node.index()].iter().all(|state| state.readers == 0) {
            return Ok(());
        }
        match &instruction.op {
            Op::Parameter { .. } => {}
            Op::Literal(tensor) => self.adopt(value, Home::Constant(tensor.clone())),
            op if op.binds_sizes() || matches!(op, Op::CopyToDevice | Op::CopyToHost) => {
                return Err(Error::internal(format!("`{}` cannot be part of a plan", op.name())));
            }
            Op::PackedDot
            | Op::Scan { .. }
            | Op::Scatter { .. }
            | Op::ScatterAlong { .. }
            | Op::Sort { .. }
            | Op::NonZero { .. }
            | Op::Suppress { .. } => self.start_primitive(node),
            _ if self.module.ty(value).elements() == 0 => self.adopt(value, Home::Arena),
            Op::Dot => self.start_dot(value),
            Op::Convolution { sliding, groups } => self.start_convolution(value, sliding, *groups),
            Op::Window { kind, window, sliding } => {
                self.start_window(value, *kind, window, sliding)
            }
            Op::Attention { scale, zero_empty_rows } => {
                self.start_attention(value, *scale, *zero_empty_rows)
            }
            Op::Reduce { .. } => self.place(value),
            op => {
                // Readers repeat a widening conversion for free, but not the work behind it.
                if self.widens(value) && self.state(value).readers > 1 {
                    let narrow = self.before_rearranging(instruction.inputs[0]);
                    if self.is_pending_arithmetic(narrow) {
                        self.place(narrow);
                    }
                }
                let cost = self.cost(value);
                self.state_mut(value).cost = cost;
                match op.is_view() || matches!(op, Op::Concat { .. }) {
                    true if cost.instructions > PENDING_LIMIT => drop(self.keep(value)),
                    false if !self.stays_pending(value) => self.place(value),
                    false if self.hoards(value) => {
                        self.place(value);
                        // Its reader then joins the later product, and not this one.
                        for id in self.source_groups(value) {
                            self.groups[id].has_readers = true;
                        }
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn cost(&self, value: Value) -> Cost {
        let instruction = &self.module[value.node];
        let (operations, loads, slow) = match instruction.op {
            Op::Pointwise(op) => (1, 0, !op.is_cheap()),
            Op::Gather { .. } | Op::Pad { .. } | Op::Concat { .. } => (1, 1, false),
            _ => (0, 0, false),
        };
        let is_whole = usize::from(!matches!(instruction.op, Op::Broadcast(_)));
        instruction.inputs.iter().fold(
            Cost { instructions: 1, operations, loads, whole_loads: 0, slow },
            |sum, &input| {
                let is_number = self.module.literal(input).is_some_and(|tensor| tensor.len() == 1);
                let loads = usize::from(!is_number);
                let read = Cost { loads, whole_loads: loads, ..Cost::default() };
                let more = if self.is_pending(input) { self.state(input).cost } else { read };
                Cost {
                    instructions: sum.instructions + more.instructions,
                    operations: sum.operations + more.operations,
                    loads: sum.loads + more.loads,
                    whole_loads: sum.whole_loads + is_whole * more.whole_loads,
                    slow: sum.slow || more.slow,
                }
            },
        )
    }

    fn widens(&self, value: Value) -> bool {
        let instruction = &self.module[value.node];
        let size = |input: Value| self.module.ty(input).dtype.size();
        matches!(instruction.op, Op::Pointwise(ScalarOp::Cast(to)) if to.size() >= size(instruction.inputs[0]))
    }

    fn before_rearranging(&self, mut value: Value) -> Value {
        while let (Op::Reshape(_) | Op::Permute(_), &[input]) =
            (&self.module[value.node].op, self.aligned_inputs(value))
        {
            value = input;
        }
        value
    }

    fn is_pending_arithmetic(&self, value: Value) -> bool {
        self.is_pending(value)
            && matches!(self.module[value.node].op, Op::Pointwise(_))
            && (self.state(value).cost.loads > 1 || !self.source_groups(value).is_empty())
    }

    fn stays_pending(&self, value: Value) -> bool {
        let State { readers, stretched, cost, .. } = *self.state(value);
        // Computing these again costs less than reading them back.
        let trivial = !cost.slow && cost.loads == 0 && cost.operations <= 8;
        let light = !cost.slow && cost.operations <= 3;
        cost.instructions <= PENDING_LIMIT
            && (trivial || self.widens(value) || (readers == 1 && (light || !stretched)))
    }

    /// Whether an epilogue could combine terms that would otherwise all wait in memory for a later
    /// product, as in a sum of branches.
    fn hoards(&self, value: Value) -> bool {
        let State { outlives_product, cost, .. } = *self.state(value);
        outlives_product && cost.whole_loads > 1 && self.follows_free_epilogue(value)
    }

    fn follows_free_epilogue(&self, value: Value) -> bool {
        match self.state(value).member {
            Some((id, _)) => self.has_free_epilogue(id),
            None if matches!(self.module[value.node].op, Op::Broadcast(_)) => false,
            None => self.aligned_inputs(value).iter().any(|&it| self.follows_free_epilogue(it)),
        }
    }

    fn has_free_epilogue(&self, id: GroupId) -> bool {
        self.groups[id].region.contraction.is_some() && !self.groups[id].has_readers
    }

    /// Makes a pending value a member of some group.
    pub fn place(&mut self, value: Value) {
        let instruction = &self.module[value.node];
        let spanned =
            if matches!(instruction.op, Op::Reduce { .. }) { instruction.inputs[0] } else { value };
        let mut candidates = self.source_groups(spanned);
        // An epilogue is free, so a contraction that nothing waits for yet comes before the latest group.
        candidates.sort_by_key(|&id| {
            std::cmp::Reverse((self.has_free_epilogue(id), self.groups[id].level, id))
        });
        candidates.dedup();
        candidates.retain(|&id| self.groups[id].region.body.len() <= GROUP_LIMIT);
        let joined =
            candidates.into_iter().take(3).find_map(|id| Some((id, self.extend(id, value)?)));
        let (id, member) = joined
            .or_else(|| self.sweep_again(value))
            .unwrap_or_else(|| self.compute_apart(value, spanned));
        self.state_mut(value).member = Some((id, member));
    }

    /// What a reduction reduces, and along which axes.
    fn sweep_of(&self, value: Value) -> Option<(Value, &'a [usize])> {
        let instruction = &self.module[value.node];
        let Op::Reduce { axes, .. } = &instruction.op else { return None };
        Some((instruction.inputs[0], axes))
    }

    /// Joins the group of a reduction over the same rows, which are then read once for both.
    fn sweep_again(&mut self, value: Value) -> Option<(GroupId, usize)> {
        let &(id, rows) = self.swept.get(&self.sweep_of(value)?)?;
        self.groups[id].seed = Some(self.groups[id].members[rows].at.clone());
        let member = self.extend(id, value);
        self.groups[id].seed = None;
        Some((id, member?))
    }

    /// The groups whose loops may line up with a value's axes.
    pub fn source_groups(&self, value: Value) -> Vec<GroupId> {
        match self.state(value).member {
            Some((id, _)) => vec![id],
            None => self
                .aligned_inputs(value)
                .iter()
                .flat_map(|&input| self.source_groups(input))
                .collect(),
        }
    }

    /// Computes `value` in a new group that loops over the axes of `spanned`.
    pub fn compute_apart(&mut self, value: Value, spanned: Value) -> (GroupId, usize) {
        let (group, seed) =
            Group::over(self.module.ty(spanned).shape.iter().map(|size| (size.clone(), Role::Row)));
        let id = self.add_group(Group { seed: Some(seed), ..group });
        let member = self
            .extend(id, value)
            .expect("a group with no members and no readers has no conflicts");
        let seed = self.groups[id].seed.take().expect("the group keeps its seed");
        if let Some(sweep) = self.sweep_of(value).filter(|_| spanned != value) {
            let rows = self.add_member(id, seed, 0);
            self.swept.insert(sweep, (id, rows));
        }
        self.groups[id].follow_widest_load();
        (id, member)
    }

    pub fn add_group(&mut self, group: Group) -> GroupId {
        self.groups.push(group);
        self.groups.len() - 1
    }

    /// Has a group compute `value` too, if it can, and returns the new member's position.
    pub fn extend(&mut self, id: GroupId, value: Value) -> Option<usize> {
        let Extension { body, at, expr, row, absorbed } = loop {
            match Inliner::attempt(self, id, value) {
                Ok(extension) => break extension,
                Err(Obstacle::Split { position, inner }) => self.groups[id].split(position, &inner),
                Err(Obstacle::Unstored(needed)) => drop(self.keep(needed)),
                Err(Obstacle::Conflict) => return None,
            }
        };
        let read = body.iter().filter_map(|typed| match &typed.expr {
            Expr::Load(load) => Some(load.access.buffer),
            _ => None,
        });
        if !self.order_after(id, read.collect()) {
            return None;
        }
        absorbed.into_iter().rev().for_each(|node| self.credit(id, node));
        let group = &mut self.groups[id];
        group.region.body.extend(body);
        for (position, each) in group.region.loops.iter_mut().enumerate() {
            if row.iter().any(|(_, index)| index.depends_on(position)) {
                each.role = Role::Reduced;
            }
        }
        if !row.is_empty() {
            group.row = row;
        }
        Some(self.add_member(id, at, expr))
    }

    pub fn add_member(&mut self, id: GroupId, at: Coordinates, expr: ExprId) -> usize {
        self.groups[id].members.push(Member { at, expr });
        self.groups[id].members.len() - 1
    }

    /// Records that a group does the work of an instruction.
    pub fn credit(&mut self, id: GroupId, node: NodeId) {
        // Equal constants are merged, so their views name whichever node used one first.
        let viewed =
            |at: &NodeId| self.module[*at].op.is_view().then(|| self.module[*at].inputs[0].node);
        let source = std::iter::successors(Some(node), viewed).take(PENDING_LIMIT).last();
        if source.is_some_and(|source| matches!(self.module[source].op, Op::Literal(_))) {
            return;
        }
        let origins = &mut self.groups[id].origins;
        for origin in self.module[node].origins.iter() {
            if !origins.contains(origin) {
                origins.push(origin.clone());
            }
        }
    }

    /// Lets a group read these buffers, unless that could close a cycle.
    pub fn order_after(&mut self, id: GroupId, buffers: Vec<BufferId>) -> bool {
        let writers: Vec<_> =
            buffers.iter().flat_map(|&buffer| self.writers[buffer].clone()).collect();
        let Group { level, has_readers, .. } = self.groups[id];
        let is_later = |writer: GroupId| (self.groups[writer].level, writer) >= (level, id);
        if writers.iter().any(|&writer| writer == id || (has_readers && is_later(writer))) {
            return false;
        }
        for writer in writers {
            self.groups[writer].has_readers = true;
            if !has_readers {
                self.groups[id].level = self.groups[id].level.max(self.groups[writer].level + 1);
            }
        }
        true
    }
}
