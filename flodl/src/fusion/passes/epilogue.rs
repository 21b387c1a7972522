//! Has a product's kernel run the loop that reads its result, where the device finds that faster.
//!
//! ```text
//! before:  a = mm(x, w);  h[i][j] = gelu(a[i][j])     a is written, and read again
//! after:   h = gelu(mm(x, w))                         one kernel, which stores a only if another node reads it
//! ```

use crate::fusion::dependencies::with_users;
use crate::fusion::kernel::TILE_HEIGHT;
use crate::fusion::loops::{Access, Affine, Expr, Function, Loop, Value, Way};
use crate::fusion::program::{
    Arg, Call, Factors, FusedProduct, Node, Operand, Program, Tiling, Work,
};
use crate::fusion::{Target, Trials, lower};
use crate::raw::find_op;

/// A smaller result stays in the cache, and its loop costs little more than a launch.
const LEAST_BYTES_IN_LAUNCHES: usize = 2;
/// The loop must take at least this share of the product's time.
const LEAST_SHARE: usize = 20;

/// A product, and a loop that reads all of its result. Both are places in the program.
struct Pair {
    product: usize,
    reader: usize,
    /// Something else needs the result too.
    is_kept: bool,
    epilogues: Vec<Epilogue>,
}

/// The kernel that runs both the product and the loop.
#[derive(Clone, Copy)]
enum Epilogue {
    CublasLt,
    Generated(Tiling),
}

/// The trials of each pair may take `limit` bytes.
pub fn fuse_products(
    program: &mut Program,
    target: &Target,
    limit: usize,
    trials: &mut dyn Trials,
) {
    let (before, users) = with_users(program, usize::MAX);
    let mut order = Order::new(before);
    let readers = 0..program.nodes.len();
    let pairs =
        readers.filter_map(|reader| Pair::ending_at(reader, program, &users, &order, target));
    let (pairs, contests): (Vec<_>, Vec<_>) = pairs
        .filter_map(|mut pair| pair.contest(program, target).map(|contest| (pair, contest)))
        .unzip();

    let mut places = Vec::from_iter(program.nodes.iter().map(|node| vec![node.clone()]));
    for (pair, winner) in pairs.iter().zip(trials.fastest(contests, limit)) {
        let Some((&epilogue, place)) = winner
            .checked_sub(1)
            .and_then(|at| pair.epilogues.get(at))
            .zip(order.meeting_place(pair))
        else {
            continue;
        };
        let Some(nodes) = pair.joined(epilogue, place, program, target) else { continue };
        for node in [pair.product, pair.reader] {
            (places[node], order.moved_to[node]) = (Vec::new(), Some(place));
        }
        places[place] = nodes;
    }
    program.nodes = places.concat();
}

/// The program's dependencies, while nodes are joined.
struct Order {
    before: Vec<Vec<usize>>,
    after: Vec<Vec<usize>>,
    moved_to: Vec<Option<usize>>,
}

impl Order {
    fn new(before: Vec<Vec<usize>>) -> Self {
        let mut after = vec![Vec::new(); before.len()];
        for (at, earlier) in before.iter().enumerate() {
            earlier.iter().for_each(|&earlier| after[earlier].push(at));
        }
        Self { moved_to: vec![None; before.len()], before, after }
    }

    /// Where the fused node can go: at the product if the loop can move up, else at the loop if the product can move
    /// down. `None` if neither can move, or if either has been fused already.
    fn meeting_place(&self, &Pair { product, reader, .. }: &Pair) -> Option<usize> {
        self.moved_to[product].or(self.moved_to[reader]).is_none().then_some(())?;
        let place = |node: usize| self.moved_to[node].unwrap_or(node);
        if self.before[reader].iter().all(|&earlier| place(earlier) <= product) {
            return Some(product);
        }
        self.after[product].iter().all(|&later| place(later) >= reader).then_some(reader)
    }
}

impl Pair {
    /// Pairs the loop `reader` with the latest suitable product that it reads.
    fn ending_at(
        reader: usize,
        program: &Program,
        users: &[Vec<usize>],
        order: &Order,
        target: &Target,
    ) -> Option<Self> {
        let (nodes, body) = (&program.nodes, program.nodes[reader].as_loop()?);
        // Tuning runs on random data, which would fail an index check.
        let is_check = |value: &Value| matches!(value.expr, Expr::Apply(Function::Checked, _));
        (!body.values.iter().any(is_check)).then_some(())?;
        let pairs = body.loads().filter_map(|load| {
            let (users, buffer) = (&users[load.buffer], &program.buffers[load.buffer]);
            let (product, others) = (users[0], users[1..].iter().filter(|&&user| user != reader));
            let (factors, result) = Factors::of(nodes[product].as_call()?, program)?;
            let is_changed =
                |user: &usize| *user < reader && nodes[*user].uses().contains(&(load.buffer, true));
            let is_overwritten = body.stores.iter().any(|store| store.access == *load);
            let is_read_sooner = others.clone().any(|&user| user < reader);
            let mut tilings = Tiling::candidates(&factors);
            tilings.retain(|tiling| {
                target.has_wgmma && 2 * tiling.tiles(&factors) >= target.multiprocessors
            });
            let epilogues =
                tilings.into_iter().map(Epilogue::Generated).chain([Epilogue::CublasLt]).collect();
            let is_worthwhile = result.form.bytes()
                >= LEAST_BYTES_IN_LAUNCHES * target.launch_bytes
                && LEAST_SHARE * body.traffic() >= nodes[product].estimated_time(target);
            let is_possible = result.buffer == load.buffer
                && nodes[product].stream == nodes[reader].stream
                && !others.clone().any(is_changed)
                && !(is_overwritten && is_read_sooner);
            let is_kept = !is_overwritten && (!buffer.is_temporary() || others.count() > 0);
            (is_possible && is_worthwhile).then_some(Self { product, reader, is_kept, epilogues })
        });
        pairs.filter(|pair| order.meeting_place(pair).is_some()).max_by_key(|pair| pair.product)
    }

    /// The alternatives to time: the two nodes unfused, then fused by each epilogue. Epilogues with no kernel are
    /// dropped.
    fn contest(&mut self, program: &Program, target: &Target) -> Option<Vec<Program>> {
        let apart = program.excerpt(&[self.product, self.reader]);
        let (own, mut ways) =
            (Self { product: 0, reader: 1, epilogues: Vec::new(), ..*self }, Vec::new());
        self.epilogues.retain(|&epilogue| {
            let mut joined = apart.clone();
            let Some(nodes) = own.joined(epilogue, 0, &mut joined, target) else { return false };
            ways.push(Program { nodes, ..joined });
            true
        });
        (!ways.is_empty()).then(|| [vec![apart], ways].concat())
    }

    /// The kernel that stands at `place` for both, and then the loop that finishes its reductions, if any.
    fn joined(
        &self,
        epilogue: Epilogue,
        place: usize,
        program: &mut Program,
        target: &Target,
    ) -> Option<Vec<Node>> {
        let [product, reader] = [self.product, self.reader].map(|at| program.nodes[at].clone());
        let (call, body) = (product.as_call()?, reader.as_loop()?);
        // Other blocks may still be reading the factors.
        let is_stored = |buffer| body.stores.iter().any(|store| store.access.buffer == buffer);
        call.operands().all(|(factor, _)| !is_stored(factor.buffer)).then_some(())?;
        let (work, finish) = match epilogue {
            Epilogue::CublasLt => (Work::Call(self.with_gelu(call, body, program)?), None),
            Epilogue::Generated(tiling) => {
                self.generated(call, body.clone(), tiling, program, target)?
            }
        };
        let mut node = Node { position: program.nodes[place].position, ..product.with(work) };
        node.absorb(&reader);
        Some([node].into_iter().chain(finish.map(|own| reader.with_loop(own))).collect())
    }

    /// The product with cuBLASLt's GELU epilogue, which needs a bias and has one result. libtorch also offers the ReLU
    /// epilogue, but that is not promised to keep a NaN.
    fn with_gelu(&self, call: &Call, body: &Loop, program: &mut Program) -> Option<Call> {
        let (result, [store]) = (call.results.first()?.as_ref()?, &body.stores[..]) else {
            return None;
        };
        let to = Operand { buffer: store.access.buffer, ..result.clone() };
        let fits = call.op.name() == "addmm"
            && !self.is_kept
            && program.buffers[to.buffer].bytes == to.form.bytes();
        (fits && lower::tanh_gelu(result, &to, program)? == *body).then_some(())?;
        let op = find_op("aten::_addmm_activation", program.nodes[self.product].site).ok()?;
        let settings = [1_i64.into(), 1_i64.into(), true.into()].map(Arg::Number);
        Some(Call { op, args: [&call.args[..3], &settings].concat(), ..call.clone() }.making(&to))
    }

    fn generated(
        &self,
        call: &Call,
        mut body: Loop,
        tiling: Tiling,
        program: &mut Program,
        target: &Target,
    ) -> Option<(Work, Option<Loop>)> {
        let ((factors, result), mut finish) = (Factors::of(call, program)?, None);
        if body.axes_reduced(Way::Down).is_some() {
            let [first, second] =
                body.in_parts(factors.lengths()[0].div_ceil(TILE_HEIGHT), &mut program.buffers)?;
            (body, finish) = (first, Some(second));
        }
        let Operand { buffer, form, .. } = result;
        let at = Affine { offset: form.layout.offset, strides: form.layout.strides };
        let stored = Access { buffer, dtype: factors.dtype, at, lookup: None };
        let (epilogue, columns) = body.as_epilogue(&form.layout.sizes, &stored, self.is_kept)?;
        let fused = FusedProduct { factors, tiling, epilogue, columns };
        fused.has_kernel(target).then(|| (Work::Product(Box::new(fused)), finish))
    }
}
