//! Prints a region's loads, arithmetic and stores for a few consecutive points, its lanes.
//!
//! WGSL has no templates, so each lane is written out: `v3_1` is expression 3 in lane 1.

use std::collections::{BTreeMap, BTreeSet};

use super::scalar::{apply, decode, encode};
use super::{Source, literal};
use crate::DType;
use crate::ir::{Dim, ScalarOp};
use crate::plan::{Access, Affine, Expr, ExprId, Load, Region, Store, Typed};
use crate::target::kernels::cost;
use crate::target::kernels::{Lanes, Loops, Points, PrintSizes};
use crate::tensor::Scalar;

/// Where an element lies: from bit `shift` of a u32, or in the whole of a `vec2<u32>`.
#[derive(Clone)]
pub struct Bits {
    word: String,
    shift: usize,
}

impl Bits {
    pub fn value(&self, dtype: DType) -> String {
        match (dtype, self.shift) {
            (DType::F16, 16) => format!("unpack2x16float({}).y", self.word),
            _ => decode(dtype, &self.low()),
        }
    }

    fn low(&self) -> String {
        if self.shift == 0 {
            self.word.clone()
        } else {
            format!("({} >> {})", self.word, self.shift)
        }
    }
}

/// The words that hold these elements in order, and zeros after them.
pub fn words(elements: &[Bits], dtype: DType) -> Vec<String> {
    let (width, per_word) = (8 * dtype.size(), (4 / dtype.size()).max(1));
    let word = |group: &[Bits]| {
        let is_in_place =
            |(at, it): (usize, &Bits)| it.word == group[0].word && it.shift == at * width;
        if group.len() == per_word && group.iter().enumerate().all(is_in_place) {
            return group[0].word.clone();
        }
        let part = |(at, it): (usize, &Bits)| {
            format!("(({} & {:#x}) << {})", it.low(), (1 << width) - 1, at * width)
        };
        format!("({})", group.iter().enumerate().map(part).collect::<Vec<_>>().join(" | "))
    };
    elements.chunks(per_word).map(word).collect()
}

pub struct Printer<'s, 'a> {
    pub source: &'s mut Source<'a>,
    /// The value of [`Expr::Product`] in each lane.
    pub products: Vec<String>,
    points: Points<'s>,
    /// The expressions that have variables in this scope, with the bits of those that are loads.
    defined: BTreeMap<ExprId, Vec<Bits>>,
    chunks_read: usize,
    text: String,
}

impl<'s, 'a> Printer<'s, 'a> {
    pub fn new(source: &'s mut Source<'a>, region: &'s Region, loops: Loops, lanes: Lanes) -> Self {
        Self {
            source,
            products: Vec::new(),
            points: Points::new(region, loops, lanes),
            defined: BTreeMap::new(),
            chunks_read: 0,
            text: String::new(),
        }
    }

    pub fn line(&mut self, line: impl AsRef<str>) {
        self.text.extend([line.as_ref(), "\n"]);
    }

    /// Prints `head`, and then a block whose variables end with it.
    pub fn block(&mut self, head: impl AsRef<str>, body: impl FnOnce(&mut Self)) {
        let outer = self.defined.clone();
        self.line(format!("{} {{", head.as_ref()));
        body(self);
        self.line("}");
        self.defined = outer;
    }

    pub fn variable(&self, id: ExprId, lane: usize) -> String {
        format!("v{id}_{}", if self.points.varies(id) { lane } else { 0 })
    }

    /// How many variables an expression has.
    pub fn lanes_of(&self, id: ExprId) -> usize {
        if self.points.varies(id) { self.points.lanes.count } else { 1 }
    }

    /// Gives an expression its variables, from its value in each lane.
    pub fn assign(&mut self, id: ExprId, mut value: impl FnMut(&mut Self, usize) -> String) {
        for lane in 0..self.lanes_of(id) {
            let value = value(self, lane);
            self.line(format!("let v{id}_{lane} = {value};"));
        }
        self.defined.entry(id).or_default();
    }

    /// Those of `roots` and of what they are computed from that have no variables yet.
    pub fn missing(&self, roots: impl IntoIterator<Item = ExprId>) -> BTreeSet<ExprId> {
        let is_defined = |id| self.defined.contains_key(&id);
        self.points.sources(roots, is_defined).into_iter().filter(|&id| !is_defined(id)).collect()
    }

    pub fn compute(&mut self, roots: impl IntoIterator<Item = ExprId>) {
        for id in self.missing(roots) {
            let typed = &self.points.region.body[id];
            match &typed.expr {
                Expr::Constant(scalar) => self.assign(id, |this, _| this.constant(id, *scalar)),
                Expr::Moved(..) => unreachable!("this target grows no caches"),
                Expr::Product => self.assign(id, |this, lane| this.products[lane].clone()),
                Expr::Index(affine) => self.assign(id, |this, lane| {
                    let moving = this.index(&Affine { offset: Dim::ZERO, ..affine.clone() }, lane);
                    format!(
                        "add_i64(widen_i32({moving}), {})",
                        this.source.wide_size(&affine.offset)
                    )
                }),
                Expr::Apply(op, operands) => {
                    self.assign(id, |this, lane| this.apply(id, *op, operands, lane))
                }
                Expr::Load(load) => {
                    let bits = self.load(load, self.lanes_of(id));
                    self.assign(id, |_, lane| bits[lane].value(typed.dtype));
                    self.defined.insert(id, bits);
                }
                Expr::Reduce(..) => unreachable!("the reduce family assigns totals"),
            }
        }
    }

    /// Loads the first `count` lanes. The indices of lookups must have been computed.
    pub fn load(&mut self, load: &Load, count: usize) -> Vec<Bits> {
        let dtype = self.dtype_of(&load.access);
        let run = self.points.loaded_run(load, dtype).min(self.run(&load.access)).min(count);
        let size = dtype.size();
        let mut all = Vec::new();
        for first in (0..count).step_by(run) {
            let chunk = self.read_chunk(load, first, run);
            all.extend((0..run).map(|lane| {
                let (word, shift) = (lane * size / 4, 8 * (lane * size % 4));
                let components = &"xyzw"[word..word + size.div_ceil(4)];
                let word =
                    if run * size <= 4 { chunk.clone() } else { format!("{chunk}.{components}") };
                Bits { word, shift }
            }));
        }
        all
    }

    pub fn store<'r>(&mut self, stores: impl IntoIterator<Item = &'r Store> + Clone) {
        // All loads come first, so that they are in flight together.
        let values =
            stores.clone().into_iter().map(|store| self.points.arithmetic.unrounded(store.value));
        self.compute(values.collect::<Vec<_>>());
        for Store { access, value } in stores {
            let (dtype, value) = (self.dtype_of(access), self.points.arithmetic.unrounded(*value));
            let count = self.points.stored_lanes(access);
            let is_copy =
                !self.defined[&value].is_empty() && self.points.region.body[value].dtype == dtype;
            let element = |lane: usize| match is_copy {
                true => self.defined[&value][lane % self.lanes_of(value)].clone(),
                false => Bits { word: encode(dtype, &self.variable(value, lane)), shift: 0 },
            };
            let (elements, run): (Vec<_>, _) =
                ((0..count).map(element).collect(), self.run(access));
            for (chunk, first) in elements.chunks(run).zip((0..).step_by(run)) {
                let bits = match &words(chunk, dtype)[..] {
                    [word] => word.clone(),
                    words => format!("vec{}({})", run * dtype.size() / 4, words.join(", ")),
                };
                let (write, index) =
                    (self.source.writer(access.buffer, run), self.index(&access.at, first));
                self.line(format!("{write}({}, {bits});", chunk_at(&index, run)));
            }
        }
    }

    /// Defines what has been printed, the struct `{Name}Row`, and `locate_{name}` to make one.
    pub fn finish(self, name: &str) {
        let members = self.points.indexer.row_members(self.source);
        let fields: String = (0..members.len().max(1)).map(|at| format!("at{at}: i32, ")).collect();
        let (function, values) = (name.to_lowercase(), members.join(", "));
        self.source.define(&format!(
            "struct {name}Row {{ {fields}}}\n\
             fn locate_{function}(batch: i32, number: i32) -> {name}Row {{ return {name}Row({values}); }}\n{}",
            self.text
        ));
    }

    /// Drivers take `x * 0` for zero and `x / 0` for anything, so such a constant is hidden from them.
    fn constant(&mut self, id: ExprId, scalar: Scalar) -> String {
        let is_factor = |typed: &Typed| matches!(&typed.expr, Expr::Apply(ScalarOp::Mul | ScalarOp::Div, operands) if operands.contains(&id));
        let (dtype, value) = (scalar.dtype(), scalar.to_f64());
        if !dtype.is_float()
            || (value != 0.0 && value.is_finite())
            || !self.points.region.body.iter().any(is_factor)
        {
            return literal(scalar);
        }
        let bits = self.source.argument((value as f32).to_bits() as i32);
        apply(ScalarOp::Cast(dtype.arithmetic()), DType::F32, &[format!("bitcast<f32>({bits})")])
    }

    fn apply(&self, id: ExprId, op: ScalarOp, operands: &[ExprId], lane: usize) -> String {
        let names: Vec<_> = operands.iter().map(|&operand| self.variable(operand, lane)).collect();
        match self.points.arithmetic.special_function(id, op, operands) {
            Some(function) => format!("{function}({})", names.join(", ")),
            None => apply(op, self.points.region.body[operands[operands.len() - 1]].dtype, &names),
        }
    }

    /// Reads `run` lanes from `first` on into a variable, under one test of the guards and lookups.
    fn read_chunk(&mut self, load: &Load, first: usize, run: usize) -> String {
        let (name, dtype) = (format!("chunk{}", self.chunks_read), self.dtype_of(&load.access));
        self.chunks_read += 1;
        let mut tests = Vec::new();
        for guard in &load.guards {
            let (index, bound) = (self.index(&guard.index, first), self.source.size(&guard.bound));
            tests.push(format!("is_within({index}, {bound})"));
        }
        let mut nesting =
            Vec::from_iter((!tests.is_empty()).then(|| format!("if {} {{", tests.join(" & "))));
        let mut index = self.index(&load.access.at, first);
        for (number, lookup) in load.lookups.iter().enumerate() {
            let (bound, code) =
                (self.source.size(&lookup.bound), self.source.fault(&lookup.origins));
            let (dtype, value) =
                (self.points.region.body[lookup.index].dtype, self.variable(lookup.index, first));
            let value = apply(ScalarOp::Cast(DType::I64), dtype, &[value]);
            nesting.push(format!(
                "{{\nlet place{number} = resolve({value}, {bound}, {code});\nif place{number} >= 0 {{"
            ));
            index += &format!(" + place{number} * {}", self.source.size(&lookup.stride));
        }
        let read =
            format!("{}({})", self.source.reader(load.access.buffer, run), chunk_at(&index, run));
        if nesting.is_empty() {
            self.line(format!("let {name} = {read};"));
            return name;
        }
        let fill = load.fill.cast(dtype).bytes().repeat(run.max(4));
        let words =
            fill.as_chunks().0.iter().map(|&word| format!("{:#x}u", u32::from_le_bytes(word)));
        let fill = match &words.take((run * dtype.size()).div_ceil(4)).collect::<Vec<_>>()[..] {
            [word] => word.clone(),
            words => format!("vec{}({})", words.len(), words.join(", ")),
        };
        let opening = nesting.join("\n");
        let closing = "\n}".repeat(opening.matches('{').count());
        self.line(format!("var {name} = {fill};\n{opening}\n{name} = {read};{closing}"));
        name
    }

    /// How many lanes one access can move.
    fn run(&self, access: &Access) -> usize {
        // Each width of a buffer takes a binding of its own.
        let is_crowded =
            cost::accesses(self.points.region).count() >= self.source.problem.device.bindings;
        let is_shared = || {
            cost::accesses(self.points.region).filter(|it| it.buffer == access.buffer).count() > 1
        };
        if is_crowded && is_shared() {
            return 1;
        }
        self.points.run(access, self.dtype_of(access))
    }

    fn index(&mut self, affine: &Affine, lane: usize) -> String {
        let (first, stride) =
            (self.points.indexer.index(self.source, affine), self.points.lanes.stride(affine));
        if lane == 0 || stride == 0 {
            return first;
        }
        format!("{first} + {lane} * {}", self.source.size(&stride))
    }

    fn dtype_of(&self, access: &Access) -> DType {
        self.source.problem.buffers[access.buffer].dtype
    }
}

fn chunk_at(index: &str, run: usize) -> String {
    if run == 1 { index.into() } else { format!("({index}) >> {}", run.ilog2()) }
}
