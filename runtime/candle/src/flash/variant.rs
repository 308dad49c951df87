//! The program for one kind of call.

use attnc_runtime::DType;

/// What a call's program depends on. Every other argument is passed when it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Variant {
    pub dtype: DType,
    pub heads: usize,
    pub kv_heads: usize,
    pub dim: usize,
    pub v_dim: usize,
    /// The types of `seqlens_q` and `seqlens_k`.
    pub offsets: Option<[DType; 2]>,
    /// The type of `block_table`, and the slots in a page.
    pub pages: Option<(DType, usize)>,
    /// The type of `mm_prefix_ranges`.
    pub ranges: Option<DType>,
    pub left: bool,
    pub right: Right,
    pub alibi: bool,
    pub softcap: bool,
}

/// How far past its own position a query sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Right {
    All,
    Causal,
    Window,
}

impl Variant {
    /// One program, `flash_attn`, whose parameters are named as candle-flash-attn's are.
    pub fn source(&self) -> String {
        let Variant {
            dtype,
            heads,
            kv_heads,
            dim,
            v_dim,
            ..
        } = self;
        let (queries, keys) = match (self.offsets, self.pages) {
            (None, _) => ("B, M", "B, N".into()),
            (Some(_), None) => ("M", "N".into()),
            (Some(_), Some((_, slots))) => ("M", format!("PAGES, {slots}")),
        };
        let mut inputs = vec![
            format!("q: {dtype}[{queries}, {heads}, {dim}]"),
            format!("k: {dtype}[{keys}, {kv_heads}, {dim}]"),
            format!("v: {dtype}[{keys}, {kv_heads}, {v_dim}]"),
            "softmax_scale: f32".into(),
        ];
        let mut options = vec!["scale = softmax_scale".to_owned()];
        let mut lengths = "";
        if self.offsets.is_none() || self.pages.is_some() {
            options.push("layout = bshd".into());
        }
        if let Some([q_type, k_type]) = self.offsets {
            inputs.push(format!("seqlens_q: {q_type}[B + 1]"));
            inputs.push(format!("seqlens_k: {k_type}[B + 1]"));
            options.push("q_offsets = seqlens_q".into());
            if let Some((page_type, _)) = self.pages {
                inputs.push(format!("block_table: {page_type}[B, P]"));
                lengths = "let lengths: i64[B] = |b| seqlens_k[b + 1] - seqlens_k[b];";
                options.push("pages = block_table, kv_len = lengths".into());
            } else {
                options.push("kv_offsets = seqlens_k".into());
            }
        }
        options.extend(self.mask(&mut inputs));
        options.extend(self.score(&mut inputs));
        format!(
            "program flash_attn(in {}, out o: {dtype}[{queries}, {heads}, {v_dim}]) {{
                {lengths}
                o = attention(q, k, v, {});
            }}",
            inputs.join(", in "),
            options.join(", "),
        )
    }

    fn mask(&self, inputs: &mut Vec<String>) -> Option<String> {
        let mut bounds = Vec::new();
        if self.left {
            inputs.push("window_size_left: i32".into());
            bounds.push("pos(i) - window_size_left <= j");
        }
        match self.right {
            Right::All => {}
            Right::Causal => bounds.push("causal(i, j)"),
            Right::Window => {
                inputs.push("window_size_right: i32".into());
                bounds.push("j <= pos(i) + window_size_right");
            }
        }
        let window = (!bounds.is_empty()).then(|| bounds.join(" && "))?;
        let Some(range_type) = self.ranges else {
            return Some(format!("mask = |i, j| {window}"));
        };
        inputs.push(format!("mm_prefix_ranges: {range_type}[B, R, 2]"));
        let shared = "mm_prefix_ranges[b, r, 0] <= min(pos(i), j) && max(pos(i), j) < mm_prefix_ranges[b, r, 1]";
        Some(format!(
            "mask = |b, _, i, j| {window} || sum(R, |r| ({shared}) as i32) > 0"
        ))
    }

    fn score(&self, inputs: &mut Vec<String>) -> Option<String> {
        let mut score = "s";
        if self.softcap {
            inputs.push("softcap: f32".into());
            score = "softcap * tanh(s / softcap)";
        }
        if !self.alibi {
            return self.softcap.then(|| format!("score = |s| {score}"));
        }
        inputs.push(format!("alibi_slopes: f32[{}]", self.heads));
        Some(format!(
            "score = |s, _, h, i, j| {score} - alibi_slopes[h] * abs(pos(i) - j)"
        ))
    }
}
