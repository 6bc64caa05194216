// Writes what zod generates for everyday types, each with a value that zod accepts.
// With zod 4.6 installed: node make.mjs > schemas.jsonl
import { z } from "zod";

const UUID = "123e4567-e89b-42d3-a456-426614174000";
const tree = z.object({
  name: z.string(),
  get children() {
    return z.array(tree);
  },
});
const a = z.object({ kind: z.literal("a"), size: z.number() });
const b = z.object({ kind: z.literal("b") });

const cases = {
  record: [z.record(z.string(), z.number()), { a: 1 }],
  enumRecord: [z.record(z.enum(["a", "b"]), z.number()), { a: 1, b: 2 }],
  partialRecord: [z.partialRecord(z.enum(["a", "b"]), z.number()), { b: 2 }],
  uuidRecord: [z.record(z.uuid(), z.number()), { [UUID]: 2 }],
  email: [z.email(), "a@b.co"],
  url: [z.url(), "https://example.com/c"],
  uuid: [z.uuid(), UUID],
  datetime: [z.iso.datetime(), "2024-01-02T03:04:05Z"],
  date: [z.iso.date(), "2024-01-02"],
  time: [z.iso.time(), "03:04:05"],
  duration: [z.iso.duration(), "P1D"],
  ipv4: [z.ipv4(), "192.0.2.1"],
  cidr: [z.cidrv4(), "192.0.2.0/24"],
  hostname: [z.hostname(), "example.com"],
  base64: [z.base64(), "YQ=="],
  ulid: [z.ulid(), "01ARZ3NDEKTSV4RRFFQ69G5FAV"],
  emoji: [z.emoji(), "🦉"],
  affixes: [z.string().startsWith("a").endsWith("z"), "abz"],
  lowercase: [z.string().lowercase().min(1).max(5), "ab"],
  lookahead: [z.string().regex(/^(?=.*\d).{4,}$/), "abc1"],
  looseRange: [z.string().regex(/^[\w-.]+$/), "a-b"],
  int: [z.int(), -3],
  price: [z.number().positive().multipleOf(0.01), 1.25],
  tuple: [z.tuple([z.string()], z.number()), ["a", 1, 2]],
  nullable: [z.union([z.string(), z.number()]).nullable(), null],
  literal: [z.literal(["a", 1]), 1],
  tagged: [z.discriminatedUnion("kind", [a, b]), { kind: "b" }],
  xor: [z.xor([z.string().min(2), z.string().max(3)]), "a"],
  intersection: [z.intersection(b, z.object({ n: z.number() })), { kind: "b", n: 1 }],
  recursive: [tree, { name: "a", children: [{ name: "b", children: [] }] }],
  json: [z.json(), { a: [1, null] }],
  never: [z.object({ a: z.never().optional() }), {}],
  notes: [z.object({ a: z.string().default("x").describe("d").readonly() }), { a: "y" }],
};

for (const [name, [type, value]] of Object.entries(cases)) {
  type.parse(value);
  const [schema, older] = ["draft-2020-12", "draft-7"].map((target) =>
    z.toJSONSchema(type, { target }),
  );
  console.log(JSON.stringify({ name, schema, value }));
  if (JSON.stringify({ ...older, $schema: schema.$schema }) !== JSON.stringify(schema)) {
    console.log(JSON.stringify({ name: `${name}-draft-7`, schema: older, value }));
  }
}
