//! Prints a region's loads, arithmetic and stores for a few consecutive points, its lanes.

use std::collections::BTreeMap;

use super::scalar::apply;
use super::{Lanes, Loops, Source, literal, stored_type, value_type};
use crate::DType;
use crate::ir::Dim;
use crate::plan::{Access, Affine, Expr, ExprId, Guard, Load, Lookup, Region, Store};
use crate::target::kernels::{Points, power_of_two_factor};

/// A static member function with `p` as its first parameter.
pub fn function(result: &str, name: &str, parameters: &str, body: &str) -> String {
    let separator = if parameters.is_empty() { "" } else { ", " };
    format!(
        "static DEVICE {result} {name}(const Params& p{separator}{parameters}) {{\n{body}\n}}\n"
    )
}

pub struct Printer<'s, 'a> {
    pub source: &'s mut Source<'a>,
    points: Points<'s>,
    /// Values that are not computed here: the array that holds each, and whether it has all lanes.
    held: BTreeMap<ExprId, (String, bool)>,
    /// During a fetch, the faults that it reports at its end, each from `valid` and its position here.
    deferred: Option<Vec<String>>,
}

impl<'s, 'a> Printer<'s, 'a> {
    pub fn new(source: &'s mut Source<'a>, region: &'s Region, loops: Loops, lanes: Lanes) -> Self {
        Self {
            source,
            points: Points::new(region, loops, lanes),
            held: BTreeMap::new(),
            deferred: None,
        }
    }

    /// Says that `array[lane]`, or `array[0]` without `has_lanes`, is the value of an expression.
    pub fn hold(&mut self, id: ExprId, array: String, has_lanes: bool) {
        self.held.insert(id, (array, has_lanes));
    }

    /// The loads that can be made before any arithmetic on a total or a product, and that are
    /// needed for more than a lookup.
    pub fn early_loads(&self) -> Vec<ExprId> {
        let body = &self.points.region.body;
        let mut is_late = Vec::with_capacity(body.len());
        for typed in body {
            let inherited = typed.expr.operands().iter().any(|&operand| is_late[operand]);
            is_late.push(inherited || matches!(typed.expr, Expr::Reduce(..) | Expr::Product));
        }
        let mut is_used = vec![false; body.len()];
        self.points.region.stores.iter().for_each(|store| is_used[store.value] = true);
        let is_early = |id: usize| matches!(body[id].expr, Expr::Load(_)) && !is_late[id];
        for id in (0..body.len()).rev() {
            if is_used[id] && !is_early(id) {
                body[id].expr.operands().into_iter().for_each(|operand| is_used[operand] = true);
            }
        }
        (0..body.len()).filter(|&id| is_used[id] && is_early(id)).collect()
    }

    /// Whether a load may come before the wait for earlier kernels.
    pub fn is_constant(&self, id: ExprId) -> bool {
        let load = self.load_of(id);
        load.lookups.is_empty() && self.source.problem.buffers[load.access.buffer].is_constant
    }

    /// Defines the struct `name` with a pack for each load. From now on they are read from `variable`.
    pub fn holder(&mut self, name: &str, variable: &str, loads: &[ExprId]) -> String {
        let mut members = String::new();
        for &id in loads {
            let count = self.lanes_of(self.load_of(id));
            let stored = stored_type(self.points.region.body[id].dtype);
            members += &format!("Pack<{stored}, {count}> v{id};\n");
            self.hold(id, format!("{variable}.v{id}"), count > 1);
        }
        format!("struct {name} {{\n{members}}};\n")
    }

    /// Statements that make these loads, which have a holder.
    pub fn fetch(&mut self, loads: &[ExprId]) -> String {
        // A lookup's index is loaded again, as its own holder may not be filled yet.
        let held = std::mem::take(&mut self.held);
        self.deferred = Some(Vec::new());
        let (mut indices, mut together, mut by_lane) = (Vec::new(), String::new(), String::new());
        for id in loads {
            let load = self.load_of(*id);
            if self.points.is_uniform(load) {
                indices.extend(load.lookups.iter().map(|lookup| lookup.index));
                together += &self.guarded_load(load, self.lanes_of(load), false, &held[id].0);
            } else {
                by_lane += &self.load(load, &held[id].0);
            }
        }
        // All indices are read before the first is checked, so that they are in flight together.
        let text = self.after_values(&indices, together) + &by_lane;
        self.held = held;
        // A lookup within another's index is met later, and may be why that one fails.
        let faults = self.deferred.take().unwrap_or_default().into_iter().enumerate().rev();
        let around = |(at, fault)| {
            (format!("bool valid{at} = true;\n"), format!("report({fault}, valid{at});\n"))
        };
        let (flags, reports): (String, String) = faults.map(around).unzip();
        if flags.is_empty() { text } else { format!("{{\n{flags}{text}{reports}}}\n") }
    }

    /// How many lanes a load's pack has: one if all would be equal.
    pub fn lanes_of(&self, load: &Load) -> usize {
        self.points.loaded_lanes(load)
    }

    /// Statements that assign a load's pack to `target`.
    pub fn load(&mut self, load: &Load, target: &str) -> String {
        let count = self.lanes_of(load);
        let indices: Vec<_> = load.lookups.iter().map(|lookup| lookup.index).collect();
        if self.points.is_uniform(load) {
            let pack = self.guarded_load(load, count, false, target);
            return self.after_values(&indices, pack);
        }

        let stored = stored_type(self.dtype_of(&load.access));
        let one = self.guarded_load(load, 1, true, "one");
        let insert = format!("Pack<{stored}, 1> one;\n{one}{target}.insert(lane, one.bits());\n");
        format!("{target} = {{}};\n{}", self.for_lanes(count, &indices, &insert))
    }

    /// Runs `statements` for `count` lanes, with `v{id}` defined for each root. What all lanes share
    /// comes before the loop: compilers do not merge copies of code that has a branch.
    pub fn for_lanes(&mut self, count: usize, roots: &[ExprId], statements: &str) -> String {
        let needed = self.points.sources(roots.iter().copied(), |id| self.is_held(id));
        let (own, shared): (Vec<_>, Vec<_>) =
            needed.into_iter().partition(|&id| self.points.varies(id));
        let [shared, own] =
            [shared, own].map(|ids| ids.into_iter().map(|id| self.value(id)).collect::<String>());
        let lanes = format!("FOR_LANES({count}) {{\n{own}{statements}}}\n");
        if shared.is_empty() { lanes } else { format!("{{\n{shared}{lanes}}}\n") }
    }

    /// Whether an expression may differ between lanes.
    pub fn varies_by_lane(&self, id: ExprId) -> bool {
        self.points.varies(id)
    }

    pub fn is_held(&self, id: ExprId) -> bool {
        self.held.contains_key(&id)
    }

    /// Statements that compute and make these stores.
    pub fn stores(&mut self, stores: &[&Store]) -> String {
        let (mut arrays, mut results, mut writes) = (String::new(), String::new(), String::new());
        let (mut roots, mut lanes) = (Vec::new(), 1);
        for (number, &Store { access, value }) in stores.iter().enumerate() {
            let (dtype, region) = (self.dtype_of(access), self.points.region);
            let (value, lookup) = match &region.body[*value].expr {
                Expr::Moved(operand, lookup) => (operand, Some(lookup)),
                _ => (value, None),
            };
            let count = self.points.stored_lanes(access);
            let is_load = matches!(region.body[*value].expr, Expr::Load(_));
            let pack = match self.held.get(value) {
                // A copy keeps its bits, and needs no conversion.
                Some((pack, has_lanes)) if is_load && *has_lanes == (count > 1) => pack.clone(),
                _ => {
                    arrays += &format!("{} result{number}[{count}];\n", value_type(dtype));
                    let (lane, value) = (
                        if count > 1 { "lane" } else { "0" },
                        self.points.arithmetic.unrounded(*value),
                    );
                    results += &format!("result{number}[{lane}] = v{value};\n");
                    roots.push(value);
                    lanes = lanes.max(count);
                    format!("pack<{}>(result{number})", stored_type(dtype))
                }
            };
            let run = self.points.run(access, dtype);
            let (pointer, index) = (self.source.write(access.buffer), self.index(&access.at));
            let stride = self.stride_argument(&access.at, count);
            let Some(lookup) = lookup else {
                writes += &format!("store<{run}>({pointer} + ({index}), {pack}{stride});\n");
                continue;
            };
            let (resolves, step) = self.resolve(lookup, "place");
            let run = power_of_two_factor(&lookup.stride, run);
            let write = format!(
                "if (index_t place; {resolves}) store<{run}>({pointer} + ({index}{step}), {pack}{stride});\n"
            );
            writes += &self.after_values(&[lookup.index], write);
        }
        if roots.is_empty() {
            return writes;
        }
        format!("{arrays}{}{writes}", self.for_lanes(lanes, &roots, &results))
    }

    /// An index at the first lane, as an `index_t`.
    pub fn index(&mut self, affine: &Affine) -> String {
        self.points.indexer.index(self.source, affine)
    }

    /// A function that gives the product of these loops' extents.
    pub fn extent(&mut self, name: &str, loops: &[usize]) -> String {
        let extent =
            Dim::product(loops.iter().map(|&position| &self.points.region.loops[position].extent));
        function("index_t", name, "", &format!("return {};", self.source.size(&extent)))
    }

    /// Defines the struct `name` with `LANES`, `Row`, `locate` and these members.
    pub fn finish(self, name: &str, members: &str) {
        let Self { source, points: Points { indexer, lanes, .. }, .. } = self;
        let (mut fields, mut body) = (String::new(), String::from("Row row = {};\n"));
        for (number, value) in indexer.row_members(source).iter().enumerate() {
            fields += &format!("index_t at{number};\n");
            body += &format!("row.at{number} = {value};\n");
        }
        let batch = if indexer.loops.batch.is_some() { "index_t batch, " } else { "" };
        let locate =
            function("Row", "locate", &format!("{batch}index_t number"), &(body + "return row;"));
        source.define(&format!(
            "struct {name} {{\nstatic constexpr int LANES = {};\nstruct Row {{\n{fields}}};\n\
             {locate}{members}}};",
            lanes.count
        ));
    }

    /// Puts statements in a scope that has these values at the first lane.
    fn after_values(&mut self, roots: &[ExprId], statements: String) -> String {
        if roots.is_empty() { statements } else { self.for_lanes(1, roots, &statements) }
    }

    fn load_of(&self, id: ExprId) -> &'s Load {
        match &self.points.region.body[id].expr {
            Expr::Load(load) => load,
            _ => unreachable!("only loads are fetched"),
        }
    }

    fn dtype_of(&self, access: &Access) -> DType {
        self.source.problem.buffers[access.buffer].dtype
    }

    fn value(&mut self, id: ExprId) -> String {
        let typed = &self.points.region.body[id];
        let mut before = String::new();
        let value = match (self.held.get(&id), &typed.expr) {
            (Some((array, has_lanes)), _) => {
                format!(
                    "{array}[{}]",
                    if *has_lanes && self.points.varies(id) { "lane" } else { "0" }
                )
            }
            (_, Expr::Constant(scalar)) => literal(*scalar),
            (_, Expr::Index(affine)) => {
                let moving = self.lane_index(&Affine { offset: Dim::ZERO, ..affine.clone() });
                format!("i64({moving}) + {}", self.source.wide_size(&affine.offset))
            }
            (_, Expr::Apply(op, operands)) => apply(&self.points.arithmetic, id, *op, operands),
            (_, Expr::Load(load)) => {
                let read = self.guarded_load(load, 1, true, &format!("one{id}"));
                before = format!("Pack<{}, 1> one{id};\n{read}", stored_type(typed.dtype));
                format!("one{id}[0]")
            }
            (_, Expr::Moved(..)) => unreachable!("only a store reads this"),
            (_, Expr::Reduce(..) | Expr::Product) => unreachable!("skeletons hold these"),
        };
        format!("{before}const {} v{id} = {value};\n", value_type(typed.dtype))
    }

    /// Loads `count` lanes under one test of the guards and lookups, from `lane` or else the first.
    fn guarded_load(&mut self, load: &Load, count: usize, from_lane: bool, target: &str) -> String {
        let index_of = if from_lane { Self::lane_index } else { Self::index };
        let dtype = self.dtype_of(&load.access);
        let run = self.points.loaded_run(load, dtype).min(count);
        let index = index_of(self, &load.access.at);
        let mut conditions = Vec::new();
        for Guard { index, bound } in &load.guards {
            conditions.push(format!(
                "within({}, {})",
                index_of(self, index),
                self.source.size(bound)
            ));
        }
        let (mut places, mut steps) = (Vec::new(), String::new());
        for (number, lookup) in load.lookups.iter().enumerate() {
            places.push(format!("place{number}"));
            let (resolves, step) = self.resolve(lookup, &places[number]);
            conditions.push(resolves);
            steps += &step;
        }
        let (pointer, stride) =
            (self.source.read(load.access.buffer), self.stride_argument(&load.access.at, count));
        // Loads that share their lookups then share a pointer, and differ by a constant.
        let pointer = if steps.is_empty() { pointer } else { format!("{pointer} + (0{steps})") };
        let read = format!("{target} = load<{count}, {run}>({pointer} + ({index}){stride});\n");
        if conditions.is_empty() {
            return read;
        }
        let places = if places.is_empty() {
            String::new()
        } else {
            format!("index_t {}; ", places.join(", "))
        };
        // A bad index fails the run, so reading the first element instead needs no predicate.
        if load.guards.is_empty() && load.lookups.iter().all(|it| it.bound.bounds().0 > 0) {
            return format!("{{\n{places}{};\n{read}}}\n", conditions.join("; "));
        }
        format!(
            "{target} = splat<{}, {count}>({:#x}ull);\nif ({places}{}) {read}",
            stored_type(dtype),
            load.fill.cast(dtype).bits(),
            conditions.join(if load.guards.is_empty() { " & " } else { " && " }),
        )
    }

    /// A condition that sets `place` if a lookup's index is in range, and what that adds to an index.
    fn resolve(&mut self, lookup: &Lookup, place: &str) -> (String, String) {
        let (bound, mut fault) =
            (self.source.size(&lookup.bound), self.source.fault(&lookup.origins));
        let step = format!(" + {place} * {}", self.source.size(&lookup.stride));
        if let Some(deferred) = &mut self.deferred {
            let known = deferred.iter().position(|other| *other == fault);
            let at = known.unwrap_or(deferred.len());
            deferred.extend(known.is_none().then_some(fault));
            fault = format!("valid{at}");
        }
        (format!("resolve(v{}, {bound}, {place}, {fault})", lookup.index), step)
    }

    fn lane_index(&mut self, affine: &Affine) -> String {
        let (first, stride) = (self.index(affine), self.points.lanes.stride(affine));
        if stride == 0 { first } else { format!("{first} + lane * {}", self.source.size(&stride)) }
    }

    fn stride_argument(&mut self, affine: &Affine, count: usize) -> String {
        let stride = self.points.lanes.stride(affine);
        if count == 1 || stride == 1 {
            String::new()
        } else {
            format!(", {}", self.source.size(&stride))
        }
    }
}
