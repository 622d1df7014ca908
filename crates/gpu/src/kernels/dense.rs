//! Launches the products around `dense.wgsl`.

use spillway_formats::{Encoding, Float, Matrix};
use spillway_ops::{MatrixId, Norm, Products, Rows, batches};

use super::NONE;
use super::bindings::dense::{Arguments, GROUPS_SHIFT};
use super::product::{FEW_TOKENS, Geometry, Kind, RUN, TILE};
use crate::decoders::{Decoder, Product, Weights};
use crate::dense::Piece;
use crate::machine::Launcher;
use crate::shaders::Shader;
use crate::work;

/// A piece of a matrix, and its results.
struct Part {
    piece: Piece,
    encoding: Encoding,
    product: Product,
    out: Rows,
    kind: Kind,
}

impl Part {
    fn is_whole(&self) -> bool {
        self.piece.rows.len() == self.out.width
    }

    /// For one token.
    fn work(&self, columns: usize) -> usize {
        work::product(self.piece.rows.len() * columns, self.kind != Kind::Single)
    }

    fn can_share_a_launch(&self, other: &Self) -> bool {
        (self.piece.bank, self.kind) == (other.piece.bank, other.kind)
            && self.is_whole()
            && other.is_whole()
            && (self.kind == Kind::Single || self.product == other.product)
    }
}

impl Launcher<'_> {
    pub fn products(&mut self, products: &Products) {
        let (x, parts) = (products.x, self.parts(products));
        let token_work = parts.iter().map(|part| part.work(x.width)).sum();
        let at_once = self.stream.at_once(token_work, if x.count > FEW_TOKENS { TILE } else { 1 });
        if x.count <= at_once {
            return self.products_at_once(products, parts);
        }
        for tokens in batches(x.count, at_once) {
            let some = products.slice(tokens);
            self.products_at_once(&some, self.parts(&some));
        }
    }

    fn products_at_once(&mut self, products: &Products, mut parts: Vec<Part>) {
        let Products { x, mut norm, sum, .. } = *products;
        if let Some((source, norm)) = norm.filter(|_| parts.is_empty()) {
            return self.rms_norm(x, source, norm);
        }
        let rounds = parts.iter().any(|part| part.kind == Kind::Tiled && part.product.integers);
        if rounds || (norm.is_some() && x.count > FEW_TOKENS) {
            self.ready(x, norm.take(), rounds);
        }
        let mut is_beside = false;
        while !parts.is_empty() {
            let first = parts.remove(0);
            let mut product = first.product;
            let others = parts.extract_if(.., |part| {
                let both = product.with(part.product).filter(|_| first.can_share_a_launch(part));
                both.map(|both| product = both).is_some()
            });

            // The parts have outputs of their own, but all wait for a launch that norms their input.
            self.stream.beside(std::mem::replace(&mut is_beside, norm.is_none()));
            let mut arguments = self.dense_arguments(x, norm.take());
            let mut groups = self.add_part(&mut arguments, 0, &first);
            let mut token_work = first.work(x.width);
            for (index, part) in (1..).zip(others) {
                token_work += part.work(x.width);
                groups += self.add_part(&mut arguments, index, &part);
            }
            arguments.stride = if first.is_whole() { 0 } else { first.out.width as u32 };
            if let Some((target, factor)) = sum {
                let target = self.arena.address(target, x.count, first.out.width);
                arguments.sum = target + first.piece.rows.start as u32;
                (arguments.gate, arguments.scale) = self.factor(factor, x.count);
            }
            let grid = [x.count.div_ceil(first.kind.tokens()), groups, 1];
            let bank = Some(&self.dense.banks[first.piece.bank]);
            let shader = first.kind.shader(product);
            self.stream.dispatch(shader, bank, &arguments, grid, x.count * token_work);
        }
    }

    /// Norms into `x` if there is a norm, and rounds `x` for the tiled products if `rounds`.
    pub fn ready(&mut self, x: Rows, norm: Option<(Rows, Norm)>, rounds: bool) {
        let shader = Shader::Ready(Product::bare(Weights::Dense, rounds));
        let grid = [x.count.div_ceil(TILE), x.count.min(TILE), 1];
        self.stream.dispatch(shader, None, &self.dense_arguments(x, norm), grid, work::rows(x));
    }

    pub fn project_groups(&mut self, out: Rows, x: Rows, matrix: MatrixId) {
        let (matrix, pieces) = &self.footprint.dense.matrices[matrix.0];
        self.arena.address(out, x.count, matrix.rows);
        let (groups, product) = (x.width / matrix.columns, self.footprint.dense_product(matrix));
        let (is_many, group) =
            (x.count > FEW_TOKENS, Matrix { rows: matrix.rows / groups, ..*matrix });
        let kind = if is_many { Kind::for_many_tokens(&group) } else { Kind::Single };
        let token_work = work::product(matrix.rows * matrix.columns, kind != Kind::Single);
        let at_once = self.stream.at_once(token_work, if is_many { TILE } else { 1 });
        for tokens in batches(x.count, at_once) {
            // A row for each member.
            let [out, x] = [out, x].map(|all| Rows {
                count: tokens.len() * groups,
                width: all.width / groups,
                ..all.slice(tokens.clone())
            });
            if kind == Kind::Tiled && product.integers {
                self.ready(x, None, true);
            }
            let piece = Piece { rows: 0..group.rows, ..pieces[0] };
            let bank = Some(&self.dense.banks[piece.bank]);
            let counts = (tokens.len() | (groups - 1) << GROUPS_SHIFT) as u32;
            let mut arguments = Arguments { counts, ..self.dense_arguments(x, None) };
            let part = Part { piece, encoding: matrix.encoding, product, out, kind };
            let workgroups = self.add_part(&mut arguments, 0, &part);
            let grid = [tokens.len().div_ceil(kind.tokens()), workgroups, groups];
            self.stream.dispatch(
                kind.shader(product),
                bank,
                &arguments,
                grid,
                tokens.len() * token_work,
            );
        }
    }

    /// `out = x · weightsᵀ`, all in scratch memory.
    pub fn scratch_product(&mut self, out: Rows, x: Rows, weights: Rows) {
        const F32: Encoding = Encoding::Float(Float::F32);
        assert_eq!((out.count, out.width, x.width), (x.count, weights.count, weights.width));
        assert!(weights.start.is_multiple_of(4));
        let Geometry { code, groups } =
            Geometry::new(Kind::Tiled, F32, [weights.count, x.width], x.count, false);
        let shader = Shader::Matmul(Product::new(Weights::Scratch, Decoder::new(F32, true), false));
        let row_work = work::product(weights.floats().len(), true);
        let at_once = self.stream.at_once(row_work, TILE);
        for tokens in batches(x.count, at_once) {
            let [out, x] = [out, x].map(|rows| rows.slice(tokens.clone()));
            let mut arguments = self.dense_arguments(x, None);
            arguments.quants[0] = 4 * self.arena.start(weights);
            (arguments.rows[0], arguments.codes) = (weights.count as u32, code);
            arguments.outputs[0] = self.arena.start(out);
            let (grid, work) = ([x.count.div_ceil(TILE), groups, 1], x.count * row_work);
            self.stream.dispatch(shader, Some(&self.arena.group), &arguments, grid, work);
        }
    }

    /// Floats first: their workgroups are few and slow.
    fn parts(&self, products: &Products) -> Vec<Part> {
        let (x, footprint, mut parts) = (products.x, self.footprint, Vec::new());
        for &(out, matrix) in products.outputs.iter().flatten() {
            let (matrix, pieces) = &footprint.dense.matrices[matrix.0];
            self.arena.address(x, out.count, matrix.columns);
            self.arena.address(out, x.count, out.width.min(matrix.rows));
            let (encoding, product) = (matrix.encoding, footprint.dense_product(matrix));
            let kind =
                if x.count > FEW_TOKENS { Kind::for_many_tokens(matrix) } else { Kind::Single };
            for piece in pieces.iter().filter(|piece| piece.rows.start < out.width) {
                let rows = piece.rows.start..piece.rows.end.min(out.width);
                parts.push(Part { piece: Piece { rows, ..*piece }, encoding, product, out, kind });
            }
        }
        parts.sort_by_key(|part| !matches!(part.encoding, Encoding::Float(_)));
        parts
    }

    /// Gives the part's workgroups.
    fn add_part(&self, arguments: &mut Arguments, index: usize, part: &Part) -> usize {
        let rows = part.piece.rows.len();
        let (shape, integers) = ([rows, arguments.runs as usize * RUN], part.product.integers);
        let Geometry { code, groups } =
            Geometry::new(part.kind, part.encoding, shape, part.out.count, integers);
        let planes = part.piece.planes.map(|offset| offset as u32);
        [arguments.quants[index], arguments.scales[index], arguments.biases[index]] = planes;
        arguments.rows[index] = rows as u32;
        arguments.codes |= code << (8 * index);
        arguments.outputs[index] = self.arena.start(part.out) + part.piece.rows.start as u32;
        groups
    }

    fn dense_arguments(&self, x: Rows, norm: Option<(Rows, Norm)>) -> Arguments {
        assert!(x.width.is_multiple_of(RUN));
        let mut arguments = Arguments {
            runs: (x.width / RUN) as u32,
            counts: x.count as u32,
            input: self.arena.start(x),
            norm: NONE,
            sum: NONE,
            gate: NONE,
            one: 1.0,
            ..Arguments::default()
        };
        if let Some((source, norm)) = norm {
            arguments.normed = arguments.input;
            arguments.input = self.arena.address(source, x.count, x.width);
            arguments.norm = self.footprint.dense.vector(norm.weight, x.width);
            arguments.epsilon = norm.epsilon;
        }
        arguments
    }
}
