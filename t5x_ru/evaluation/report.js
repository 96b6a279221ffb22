// A button sorts the examples by the number that each row keeps under its key. A second press reverses them.
const body = document.querySelector("#examples tbody");
const buttons = [...document.querySelectorAll("#examples button")];
for (const button of buttons) {
  button.addEventListener("click", () => {
    const sign = button.dataset.order === "up" ? -1 : 1;
    const value = (row) => Number(row.getAttribute(`data-${button.value}`));
    buttons.forEach((other) => delete other.dataset.order);
    button.dataset.order = sign > 0 ? "up" : "down";
    body.append(...[...body.rows].sort((a, b) => sign * (value(a) - value(b))));
  });
}
