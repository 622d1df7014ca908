//! The grammar of arguments that each stand between tags, where a string has no quotes or escapes.

use serde_json::Value;

use crate::grammar::{Lark, quoted};
use crate::json::dumps;
use crate::schema::{self, ANY, Member, Shape};

/// A parameter is `open`, its key, `before_text` and a string or else `before_json` and any other
/// value, and then `margin`, `close` and `after`.
pub(super) struct Tags {
    pub open: &'static str,
    pub before_text: &'static str,
    pub before_json: &'static str,
    pub margin: &'static str,
    pub close: &'static str,
    pub after: &'static str,
}

impl Tags {
    pub fn arguments(&self, lark: &mut Lark, root: &Value) -> String {
        let objects = schema::objects(root, root).into_iter().map(|members| match members {
            Some(members) => {
                let parameters = members.iter().map(|member| self.parameter(lark, root, member));
                parameters.collect::<Vec<_>>().join(" ") + " \"\""
            }
            None => {
                let values = self.values(lark, root, &ANY).into_iter();
                let values = values.map(|(start, rest)| format!("{} {rest}", lark.literal(start)));
                let values = values.collect::<Vec<_>>().join(" | ");
                format!("({} /[^<>\"\\n]{{1,128}}/ ({values}))*", lark.literal(self.open))
            }
        });
        format!("({})", objects.collect::<Vec<_>>().join(" | "))
    }

    fn parameter(&self, lark: &mut Lark, root: &Value, member: &Member) -> String {
        let values = self.values(lark, root, member.schema).into_iter();
        let ways = values
            .map(|(start, rest)| format!("{} {rest}", lark.between(self.open, member.key, start)));
        let optional = if member.is_required { "" } else { "?" };
        format!("({}){optional}", ways.collect::<Vec<_>>().join(" | "))
    }

    /// Each text that may follow the key, with the grammar of the rest of the parameter.
    fn values(&self, lark: &mut Lark, root: &Value, schema: &Value) -> Vec<(&'static str, String)> {
        let end = [self.margin, self.close, self.after].concat();
        let (mut texts, mut others, mut types) = (Vec::new(), Vec::new(), Vec::new());
        let (mut is_any_text, mut is_any) = (false, false);
        for shape in schema::shapes(root, schema) {
            match shape {
                Shape::Any => (is_any_text, is_any) = (true, true),
                Shape::Type("string", schema) => match lark.text_under(schema, end.trim_end()) {
                    Some(text) => texts.push(format!("{text} {}", quoted(self.after))),
                    None => is_any_text = true,
                },
                Shape::Constant(Value::String(text)) => texts.push(lark.between("", text, &end)),
                Shape::Constant(other) => others.push(lark.between("", &dumps(other), &end)),
                Shape::Type("null", _) => others.push(lark.between("", "null", &end)),
                Shape::Type(name, _) => types.push(name),
            }
        }
        let are_alike = self.before_text == self.before_json;
        if is_any_text {
            texts = vec![format!("{} {}", lark.text_until(self.close), quoted(self.after))];
            if are_alike {
                return vec![(self.before_text, texts.concat())];
            }
        }
        if is_any || !types.is_empty() {
            let mut json = schema::detached(root, schema);
            // A string has no quotes here, so it cannot come from the grammar of JSON.
            if !is_any && texts.len() + others.len() > 0 {
                types.dedup();
                json["type"] = types.into();
            }
            others.push(format!("{} {}", lark.json(&json), lark.literal(&end)));
        }
        if are_alike {
            texts.append(&mut others);
        }
        let ways = [(self.before_text, texts), (self.before_json, others)].into_iter();
        let ways = ways.filter(|(_, choices)| !choices.is_empty());
        ways.map(|(start, choices)| (start, format!("({})", choices.join(" | ")))).collect()
    }
}
