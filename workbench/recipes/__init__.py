"""Recipes, what a method must offer, and a recipe's plan for one model."""
