/// One of the forms in which a repository has its model.
#[derive(Clone, Debug)]
pub struct Quantization {
    /// `owner/name[:quant]`, which leads to it.
    pub name: String,
    /// Without a vision projector or a draft head.
    pub size_bytes: u64,
}
