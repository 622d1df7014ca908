// Numbers for people. Sizes are decimal, as on the command line.

export const count = (number) => Math.round(number).toLocaleString("en");
export const rate = (number) => (number < 100 ? number.toFixed(1) : count(number));
export const percent = (share) => `${Math.floor(share * 100)}%`;
export const tokens = (number) => `${count(number)} ${number === 1 ? "token" : "tokens"}`;

export function bytes(number) {
  if (number >= 999.5e6) return `${(number / 1e9).toFixed(2)} GB`;
  if (number > 0 && number < 999.5e3) return `${count(number / 1e3)} kB`;
  return `${count(number / 1e6)} MB`;
}
