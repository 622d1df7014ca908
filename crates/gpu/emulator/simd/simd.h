// naga includes this for `metal::uint`, which is in `metal_stdlib` here.
